"""The command line: parsing, commands and printed output."""

from mindseye.cli.parser import main

__all__ = ["main"]

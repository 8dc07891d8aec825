"""The package's exception, and imports of optional dependencies."""

import importlib
import re
import shlex
import sys
from typing import Any


class MindseyeError(Exception):
    """Invalid input, or a run that cannot continue. The message states the cause on one line."""


def import_optional(module_name: str, extra_name: str) -> Any:
    """Import a module of the extra `extra_name`. Raises `MindseyeError`, with an install command, if that fails."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        command = format_install_command(extra_name)
        raise MindseyeError(f"this feature requires the {extra_name} extra ({error}); run: {command}") from None


def format_install_command(extra_name: str) -> str:
    """Return a command that installs the extra's requirements into this interpreter's environment.

    `pip install mindseye[...]` with another environment's pip would ask the package index for that name.
    """
    from importlib import metadata

    entries = [entry.partition(";") for entry in metadata.requires("mindseye") or []]
    pattern = f"""extra == ['"]{extra_name}['"]"""
    requirements = [requirement.strip() for requirement, _, marker in entries if re.search(pattern, marker)]
    return shlex.join([sys.executable, "-m", "pip", "install", *requirements])

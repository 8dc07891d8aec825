"""The paths of the pretrained agents that ship with the package, by name."""

from pathlib import Path

SHIPPED_AGENTS = {path.stem: path for path in sorted((Path(__file__).parents[1] / "agents").glob("*.safetensors"))}

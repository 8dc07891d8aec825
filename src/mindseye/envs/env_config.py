"""Picklable descriptions of an environment, from which a worker process can create it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

FACTORY_ENV_NAME = "factory"
"""The value of `EnvConfig.env` for an environment that the caller's factory creates."""


@dataclass(frozen=True)
class EnvConfig:
    """An environment's name and options. The field names are keys in stored files."""

    env: str
    layouts: tuple[str, ...] = ()
    """The maze layouts, as text. If empty, the maze environment generates a layout for each seed."""
    generated_share: float = 0.0
    """The fraction of seeds that generate a layout although `layouts` is not empty. Only training sets it."""
    arguments: str = "{}"
    """A Gymnasium environment's keyword arguments, as JSON."""

    def to_storable(self) -> EnvConfig:
        """Return a copy for storage, without `generated_share` or any reference to code."""
        return EnvConfig(self.env, self.layouts, arguments=self.arguments)


@dataclass(frozen=True)
class FactoryEnvConfig(EnvConfig):
    """An environment that the caller's code creates. Stored files must not name that code."""

    env_factory: str | Callable[..., Any] = ""
    """A factory, or an id of the form `module:name`."""


@dataclass(frozen=True)
class RegisteredEnvConfig(EnvConfig):
    """A Gymnasium id that is registered in the caller's process, but possibly not in a worker's."""

    registered_factory: Callable[..., Any] | None = field(default=None, compare=False)
    """`gymnasium.make` bound to the id's `EnvSpec`."""

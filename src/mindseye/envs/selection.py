"""Validating the environment options that a user gives, and resolving them to an `EnvConfig`."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from mindseye.conversion import convert_path
from mindseye.envs.env_config import FACTORY_ENV_NAME, EnvConfig, FactoryEnvConfig, RegisteredEnvConfig
from mindseye.envs.registry import get_definition
from mindseye.errors import MindseyeError
from mindseye.portable import PortableFunction


class EnvSelection(NamedTuple):
    """The environment options of a command or an API call, before validation."""

    env: str | Callable[..., Any] | None
    """A built-in name, a Gymnasium id, `MODULE:ID`, a factory, or None for the stored environment."""
    layouts: Sequence[str | Path] | None = None
    generated: bool = False
    env_arguments: Mapping[str, Any] | None = None

    def resolve(self, stored_config: EnvConfig | None = None, merge_arguments: bool = False) -> EnvConfig:
        """Return the configuration. Omitted options come from `stored_config`, if that has the same environment.

        If `merge_arguments` is True, `env_arguments` change single arguments of `stored_config` and keep the others.
        Raises `MindseyeError` for an invalid option, or one that the environment does not take.
        """
        source = stored_config.env if self.env is None and stored_config else self.env
        if not (isinstance(source, str) or callable(source)):
            raise MindseyeError(f"env is {source!r:.60}; expected a name, or a function that makes the environment")
        name = FACTORY_ENV_NAME if callable(source) else source.rpartition(":")[2]
        if not stored_config or stored_config.env != name:
            stored_config = EnvConfig(name, get_definition(name).get_default_layouts())
        layouts = self._resolve_layouts(stored_config)
        arguments = self._resolve_arguments(stored_config, merge_arguments)
        if source != name:
            env_factory = PortableFunction(source) if callable(source) else source
            return FactoryEnvConfig(name, layouts, arguments=arguments, env_factory=env_factory)
        if spec := gymnasium.registry.get(name):
            registered_factory = PortableFunction(partial(gymnasium.make, spec))
            return RegisteredEnvConfig(name, layouts, arguments=arguments, registered_factory=registered_factory)
        return EnvConfig(name, layouts, arguments=arguments)

    def _resolve_layouts(self, defaults: EnvConfig) -> tuple[str, ...]:
        if self.layouts is not None and not isinstance(self.layouts, list | tuple | np.ndarray):
            raise MindseyeError(f"layouts is {self.layouts!r:.60}; expected a list of files")
        paths = [] if self.layouts is None else [convert_path("a layout", path) for path in self.layouts]
        if not (paths or self.generated):
            return defaults.layouts
        if paths and self.generated:
            raise MindseyeError("layouts cannot go with generated mazes")
        return get_definition(defaults.env).read_layouts(defaults.env, paths)

    def _resolve_arguments(self, defaults: EnvConfig, merge_arguments: bool) -> str:
        if self.env_arguments is None or (isinstance(self.env_arguments, Mapping) and not self.env_arguments):
            return defaults.arguments
        if not get_definition(defaults.env).accepts_arguments:
            raise MindseyeError(f"environment arguments are for Gymnasium environments, not {defaults.env}")
        inherited = json.loads(defaults.arguments) if merge_arguments else {}
        try:
            return json.dumps({**inherited, **self.env_arguments}, sort_keys=True, default=methodcaller("tolist"))
        except (TypeError, AttributeError) as error:
            raise MindseyeError(
                f"env_arguments must be a dict that JSON can store ({error}); or use a factory"
            ) from None

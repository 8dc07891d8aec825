"""The type, description and defaults of each setting and preset, for the help and for `docs/settings.md`."""

import ast
import inspect
import json
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from msgspec import Meta

from mindseye.config import settings as settings_module
from mindseye.config.presets import PRESET_DESCRIPTIONS, SHARED_PRESETS
from mindseye.config.settings import SETTING_GROUPS, EnvSettings, Settings
from mindseye.envs.defaults import resolve_settings
from mindseye.envs.registry import EXTERNAL_NAME, get_built_in_names, get_definition

_ENV_SETTING_NAMES = frozenset(field.name for field in fields(EnvSettings))


class SettingInfo(NamedTuple):
    """The documentation of one setting."""

    name: str
    annotation: Any
    description: str
    defaults: Mapping[str, Any]
    """The default in each environment that uses the setting, by the environment's name."""

    @property
    def value_type(self) -> Any:
        """The annotation without its constraints."""
        return _split_annotation(self.annotation)[0]

    @property
    def summary(self) -> str:
        """The first sentence of the description."""
        return self.description.partition(". ")[0].removesuffix(".") + "."

    @property
    def choices(self) -> tuple[Any, ...]:
        """The allowed values of a `Literal`, or () for another type."""
        return get_args(self.value_type) if get_origin(self.value_type) is Literal else ()

    def format_range(self) -> str:
        """Return the bounds of a number or of a list of numbers, or "" if there are none."""
        value_type, constraints = _split_annotation(self.annotation)
        if get_origin(value_type) is tuple:
            element_constraints = _split_annotation(get_args(value_type)[0])[1]
            lengths = f"{constraints.min_length} to {constraints.max_length}"
            return f"{lengths} values, each {_format_bounds(element_constraints)}"
        return "" if constraints.ge is None else _format_bounds(constraints)

    def format_defaults(self, value_format: str = "{}") -> str:
        """Return the shared default, then each environment's that differs. `value_format` wraps each value."""
        values = list(self.defaults.values())
        shared_value = values[0] if len(set(values)) == 1 else getattr(Settings, self.name)
        env_names_by_value: dict[Any, list[str]] = {}
        for env_name, value in self.defaults.items():
            if value != shared_value:
                env_names_by_value.setdefault(value, []).append(env_name)
        parts = [value_format.format(format_setting_value(shared_value))] if shared_value in values else []
        for value, env_names in env_names_by_value.items():
            parts.append(f"{', '.join(env_names)}: {value_format.format(format_setting_value(value))}")
        return "; ".join(parts)


def _split_annotation(annotation: Any) -> tuple[Any, Meta]:
    if get_origin(annotation) is Annotated:
        value_type, constraints = get_args(annotation)
        return value_type, constraints
    return annotation, Meta()


def _format_bounds(constraints: Meta) -> str:
    return f"{constraints.ge:,.12g} to {constraints.le:,.12g}"


def format_flag(setting_name: str) -> str:
    """Return the command-line flag of a setting."""
    return "--" + setting_name.replace("_", "-")


def format_setting_value(value: Any) -> str:
    """Return `value` in TOML syntax, except that a non-empty string has no quotes and a float has 6 digits at most."""
    if isinstance(value, float):
        return f"{value:g}"
    return value if value and isinstance(value, str) else json.dumps(value)


def get_env_names() -> list[str]:
    """Return the built-in environments, then the name that stands for every Gymnasium environment."""
    return [*get_built_in_names(), EXTERNAL_NAME]


def is_setting_used(env_name: str, setting_name: str) -> bool:
    """Return False for a field of `EnvSettings` that the environment does not read."""
    return setting_name not in _ENV_SETTING_NAMES or setting_name in get_definition(env_name).setting_names


def get_preset_env_names(preset: str) -> list[str]:
    """Return the environments that have `preset`."""
    return [
        name for name in get_env_names() if preset in SHARED_PRESETS or preset in get_definition(name).preset_settings
    ]


def describe_preset(preset: str) -> str:
    """Return one sentence on `preset`, which names its environments unless all have it."""
    description = PRESET_DESCRIPTIONS.get(preset, "Defined by the environment")
    if preset in SHARED_PRESETS:
        return f"{description}."
    return f"{description} ({', '.join(get_preset_env_names(preset))} only)."


@cache
def _read_field_docstrings() -> dict[str, str]:
    """Return each setting's docstring on one line. Python discards attribute docstrings, so this parses the source."""
    docstrings = {}
    for node in ast.parse(inspect.getsource(settings_module)).body:
        for statements in pairwise(node.body if isinstance(node, ast.ClassDef) else ()):
            match statements:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(docstring))):
                    docstrings[name] = " ".join(docstring.split())
    return docstrings


def get_setting_groups() -> dict[str, list[SettingInfo]]:
    """Return the settings of each group, by the group's title."""
    docstrings = _read_field_docstrings()
    env_defaults = {env_name: resolve_settings(env_name, "default", {}) for env_name in get_env_names()}

    def get_defaults(name: str) -> dict[str, Any]:
        return {
            env_name: getattr(defaults, name)
            for env_name, defaults in env_defaults.items()
            if is_setting_used(env_name, name)
        }

    return {
        (group.__doc__ or group.__name__).removesuffix("."): [
            SettingInfo(name, annotation, docstrings[name], get_defaults(name))
            for name, annotation in inspect.get_annotations(group).items()  # This excludes inherited fields.
        ]
        for group in SETTING_GROUPS
    }

"""Resolving a run's settings. Later layers win: `Settings`, the environment, the preset, then the user's overrides."""

from collections.abc import Collection
from dataclasses import fields
from typing import Any

from mindseye.config.presets import SHARED_PRESETS, get_shared_preset_values
from mindseye.config.settings import (
    OPTIMIZER_SETTING_NAMES,
    SETTING_NAMES,
    EnvSettings,
    Settings,
    SettingValues,
    create_settings,
)
from mindseye.envs.registry import get_definition, load_definitions
from mindseye.errors import MindseyeError


def get_preset_names() -> list[str]:
    """Return the shared presets, then those that only some environments have."""
    env_presets = [name for definition in load_definitions().values() for name in definition.preset_settings]
    return list(dict.fromkeys([*SHARED_PRESETS, *env_presets]))


def get_preset_values(env_name: str, preset: str, vision: object) -> dict[str, Any]:
    """Return what `preset` changes in the environment's defaults. Raises `MindseyeError` if it has no such preset."""
    if preset not in get_preset_names():
        raise MindseyeError(f"unknown preset {preset!r}; choose from {', '.join(get_preset_names())}")
    env_presets = get_definition(env_name).preset_settings
    if preset not in SHARED_PRESETS and preset not in env_presets:
        env_names = [name for name, definition in load_definitions().items() if preset in definition.preset_settings]
        raise MindseyeError(f"the preset {preset} is for {' and '.join(env_names)}, not {env_name}")
    return {**get_shared_preset_values(preset, vision), **env_presets.get(preset, {})}


def select_optimizer(env_name: str, preset: str, overrides: SettingValues) -> str:
    """Return the optimizer that `overrides` name or have settings for, or else the preset's or the environment's."""
    defaults = {**get_definition(env_name).default_settings, **get_preset_values(env_name, preset, None)}
    implied = [name for name, setting_names in OPTIMIZER_SETTING_NAMES.items() if overrides.keys() & set(setting_names)]
    default = implied[0] if len(implied) == 1 else defaults.get("optimizer", Settings.optimizer)
    return str(overrides.get("optimizer", default)).lower()


def get_default_values(env_name: str, preset: str, overrides: SettingValues) -> dict[str, Any]:
    """Return what the environment and then the preset change in the defaults of `Settings`."""
    definition = get_definition(env_name)
    optimizer = select_optimizer(env_name, preset, overrides)
    defaults = {**definition.default_settings, **definition.optimizer_settings.get(optimizer, {})}
    vision = {**defaults, **overrides}.get("vision", Settings.vision)
    return {**defaults, **get_preset_values(env_name, preset, vision), "optimizer": optimizer}


def _scale_schedule(env_name: str, settings: Settings) -> dict[str, int]:
    """Return PPO's schedule length, or shorter first phases for a CMA-ES search that would end during them."""
    if settings.optimizer == "ppo":
        return {"ramp_generations": settings.generations}
    defaults = get_default_values(env_name, "default", {"optimizer": settings.optimizer})
    names = ["lenient_generations"] + ["memory_generations"] * (not settings.read_unfrozen_memory)
    default_generations = defaults.get("generations", Settings.generations)
    return {
        name: max(settings.generations * defaults[name] // default_generations, 1)
        for name in names
        if getattr(settings, name) >= settings.generations and name in defaults
    }


def resolve_settings(env_name: str, preset: str, overrides: SettingValues) -> Settings:
    """Return the settings of a run. Raises `MindseyeError` for an unknown preset or an invalid setting."""
    values = get_default_values(env_name, preset, overrides)
    settings = create_settings({**values, **overrides})
    values.update(get_definition(env_name).get_tuned_settings(preset, settings))
    values.update(_scale_schedule(env_name, settings))
    return create_settings({**values, **overrides})


def check_no_ignored_settings(env_name: str, preset: str, settings: Settings, override_names: Collection[str]) -> None:
    """Raise `MindseyeError` if an override changes a setting that the environment or the optimizer does not read."""
    env_setting_names = {field.name for field in fields(EnvSettings)} - set(get_definition(env_name).setting_names)
    ignoring_parts = dict.fromkeys(env_setting_names, env_name)
    for optimizer, setting_names in OPTIMIZER_SETTING_NAMES.items():
        if optimizer != settings.optimizer:
            ignoring_parts |= dict.fromkeys(setting_names, f"optimizer={settings.optimizer}")
    if set(SETTING_NAMES) - set(ignoring_parts) <= set(override_names):  # A run's settings.toml has every setting.
        return
    defaults = resolve_settings(env_name, preset, {"optimizer": settings.optimizer})
    for name in sorted(ignoring_parts.keys() & set(override_names)):
        if (value := getattr(settings, name)) != getattr(defaults, name):
            raise MindseyeError(f"{name} is {value!r}, but {ignoring_parts[name]} does not use that setting")

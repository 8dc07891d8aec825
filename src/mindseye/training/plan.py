"""Resolving a request to the settings of a new or resumed run."""

import filecmp
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mindseye.config.settings import VISION_SETTING_NAMES, Settings
from mindseye.envs.defaults import check_no_ignored_settings, get_default_values, get_preset_values, resolve_settings
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.selection import EnvSelection
from mindseye.errors import MindseyeError
from mindseye.storage.run_directory import RunDirectory, read_settings_file

if TYPE_CHECKING:
    from mindseye.models.vision import VisionFactory


class RunPlan(NamedTuple):
    """A run with validated settings. Planning imports neither PyTorch nor Numba, and writes no files."""

    run_directory: RunDirectory
    env_config: EnvConfig
    settings: Settings
    preset: str | None
    vision_from: RunDirectory | None = None
    vision_model: VisionFactory | None = None
    overrides: frozenset[str] = frozenset()
    """The names of the settings that the user specified, now or when the run was last started."""


def plan_run(
    selection: EnvSelection,
    output_directory: Path,
    overrides: Mapping[str, Any],
    preset: str | None = None,
    vision_from: Path | None = None,
    vision_model: VisionFactory | None = None,
    config_path: Path | None = None,
    in_study: bool = False,
) -> RunPlan:
    """Resolve the settings of a new run, or those that resume the run in `output_directory`.

    `overrides` take precedence over the TOML file at `config_path`, and that over `preset`. Raises `MindseyeError` if
    they are invalid, or if `preset` or `vision_from` conflicts with the stored run.

    A request with no setting but `generations` resumes with the stored settings. Any other request must be complete:
    a setting that was specified before and is now omitted takes its default, so the run rejects it if that differs.
    """
    if not isinstance(preset, str | None):
        raise MindseyeError(f"preset is of type {type(preset).__name__}; expected a name")
    run_directory = RunDirectory(output_directory)
    vision_source = RunDirectory(vision_from) if vision_from else None
    stored_env_config, stored_settings = run_directory.load_config() or (None, None)
    env_config = selection.resolve(None if in_study else stored_env_config)
    values = (read_settings_file(config_path) if config_path else {}) | dict(overrides)
    is_complete = bool(in_study or config_path or values.keys() - {"generations"})
    values = ({"vision": "custom"} if vision_model is not None else {}) | values
    override_names = frozenset(values)
    if stored_settings:
        stored_preset = run_directory.read_manifest().preset
        requested_preset = preset or ("default" if is_complete else None)
        if requested_preset and stored_preset and requested_preset != stored_preset:
            raise MindseyeError(
                f"{output_directory} contains a run with another preset ({stored_preset}, not {requested_preset}); "
                "use a new --out"
            )
        override_names |= _get_stored_override_names(run_directory, stored_env_config or env_config, stored_settings)
        inherited_names = set(VISION_SETTING_NAMES if vision_from else ())
        omitted_names = override_names - values.keys() - inherited_names if is_complete else set()
        # The defaults and a preset's meaning may have changed since, so the other stored settings are kept.
        stored_values = {name: value for name, value in asdict(stored_settings).items() if name not in omitted_names}
        preset_values = (
            get_preset_values(env_config.env, preset, stored_settings.vision) if preset and not stored_preset else {}
        )
        values = stored_values | preset_values | values
        preset = stored_preset
    else:
        preset = preset or "default"
    if stored_settings and run_directory.has_vision():
        _check_same_vision(run_directory, vision_source)
        vision_source = None  # The checkpoint is already copied; `vision_from` may no longer exist.
    if vision_source:
        values = _inherit_vision_settings(vision_source, env_config.env, preset or "default", values)
    settings = resolve_settings(env_config.env, preset or "default", values)
    if not (stored_settings or in_study):  # A study's shared settings may apply to only some of its rows.
        check_no_ignored_settings(env_config.env, preset or "default", settings, override_names)
    return RunPlan(run_directory, env_config, settings, preset, vision_source, vision_model, override_names)


def _get_stored_override_names(run_directory: RunDirectory, env_config: EnvConfig, settings: Settings) -> set[str]:
    """Format 1 does not record overrides, so its overrides are the stored settings that differ from the defaults."""
    manifest = run_directory.read_manifest()
    if manifest.overrides is not None:
        return set(manifest.overrides)
    defaults = asdict(Settings()) | get_default_values(
        env_config.env, manifest.preset or "default", {"optimizer": settings.optimizer}
    )
    return {name for name in run_directory.read_setting_values() if getattr(settings, name) != defaults[name]}


def _check_same_vision(run_directory: RunDirectory, vision_source: RunDirectory | None) -> None:
    if not (vision_source and vision_source.has_vision()):
        return
    if not filecmp.cmp(run_directory.get_checkpoint_path("vision"), vision_source.get_checkpoint_path("vision"), False):
        raise MindseyeError(
            f"{run_directory.path} contains another vision model than {vision_source.path}; use a new --out"
        )


def _inherit_vision_settings(
    vision_source: RunDirectory, env: str, preset: str, values: Mapping[str, Any]
) -> dict[str, Any]:
    if not (stored_config := vision_source.load_config()) or not vision_source.has_vision():
        raise MindseyeError(f"{vision_source.path} contains no finished vision model to reuse")
    _, source_settings = stored_config
    source_values = {name: getattr(source_settings, name) for name in VISION_SETTING_NAMES}
    requested_settings = resolve_settings(env, preset, source_values | dict(values))
    conflicts = [
        f"{name}={getattr(requested_settings, name)} (expected {value})"
        for name, value in source_values.items()
        if getattr(requested_settings, name) != value
    ]
    if conflicts:
        raise MindseyeError(f"settings conflict with the vision model in {vision_source.path}: {', '.join(conflicts)}")
    return source_values | dict(values)

"""A run directory: the manifest, settings, checkpoints, metrics, agent and score of one training run."""

import json
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from mindseye.config.settings import Settings, create_settings
from mindseye.envs.env_config import EnvConfig
from mindseye.errors import MindseyeError
from mindseye.storage.files import FORMAT_VERSION, Tree, check_format_version, pack_tree, unpack_tree, write_atomically
from mindseye.text_files import read_text

AGENT_FILE = "agent.safetensors"
SCORE_FILE = "score.json"
VIDEO_FILE = "episode.mp4"
RECONSTRUCTIONS_FILE = "reconstructions.png"
_MANIFEST_FILE = "manifest.json"
_METRICS_FILE = "metrics.jsonl"
_SETTINGS_FILE = "settings.toml"
_LOCK_FILE = ".mindseye.lock"
_IGNORED_PATTERNS = ".*", "*.log", "*.out", "*.err", "*log*.txt", "*.toml", "*.sh", "*.sbatch"
_SCORE_KEYS = {"env", "episodes", "test_seeds", "mean", "std", "ci95", "median", "returns"}
_MAX_SETTINGS_BYTES = 2**20


def read_settings_file(path: Path) -> dict[str, Any]:
    """Return the unvalidated values in a TOML file. Raises `MindseyeError` if it cannot be read or parsed."""
    try:
        return tomllib.loads(read_text(path, _MAX_SETTINGS_BYTES))
    except tomllib.TOMLDecodeError as error:
        raise MindseyeError(f"{path} is not valid TOML: {error}") from None


def _describe_differences(expected: dict[str, Any], actual: dict[str, Any]) -> str:
    return ", ".join(
        f"{name}={actual[name]!r:.40} (expected {value!r:.40})"
        for name, value in expected.items()
        if actual[name] != value
    )


def list_unignored_names(directory: Path) -> set[str]:
    """Return the names in `directory`, except hidden files, logs, job scripts and unrelated TOML files."""
    return {
        entry.name
        for entry in directory.iterdir()
        if entry.name == _SETTINGS_FILE or not any(map(entry.match, _IGNORED_PATTERNS))
    }


class RunLockedError(MindseyeError):
    """Another process is training in the run directory."""


class Manifest(msgspec.Struct):
    """The content of manifest.json."""

    mindseye_format: int
    env_config: EnvConfig = msgspec.field(name="task")
    preset: str | None = None
    settings: dict[str, Any] | None = None
    """The settings that the run was trained with, so that an edit to settings.toml is detected. None in format 1."""
    overrides: list[str] | None = None
    """The names of the settings that the user specified. None in format 1."""
    vision_env: str | None = None
    """The environment of the run that the vision model was copied from."""


class RunDirectory:
    """Reads and writes the files of the run at `path`, which need not exist yet. All writes are atomic."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read_manifest(self) -> Manifest:
        """Raises `MindseyeError` if the manifest is missing, invalid or in a newer format."""
        try:
            values = json.loads((self.path / _MANIFEST_FILE).read_bytes())
            check_format_version(values["mindseye_format"], self.path)
            return msgspec.convert(values, Manifest)
        except FileNotFoundError, ValueError, KeyError, TypeError, msgspec.ValidationError:
            raise MindseyeError(
                f"{self.path} is not a mindseye run directory: it has no valid {_MANIFEST_FILE}"
            ) from None

    def is_run(self) -> bool:
        return (self.path / _MANIFEST_FILE).exists() and (self.path / _SETTINGS_FILE).exists()

    def read_setting_values(self) -> dict[str, Any]:
        return read_settings_file(self.path / _SETTINGS_FILE)

    def load_config(self) -> tuple[EnvConfig, Settings] | None:
        """Return the stored configuration, or None if the directory is available for a new run.

        Raises `MindseyeError` if it contains other data, or if a setting other than `generations` was edited.
        """
        if not self.path.exists():
            return None
        if not self.path.is_dir():
            raise MindseyeError(f"{self.path} is a file; expected a directory")
        if not (entry_names := list_unignored_names(self.path)):
            return None
        manifest = self.read_manifest()
        if entry_names == {_MANIFEST_FILE}:  # The run was interrupted before it wrote its settings.
            return None
        settings = create_settings(self.read_setting_values())
        if manifest.settings is not None:
            trained_settings = replace(create_settings(manifest.settings), generations=settings.generations)
            if differences := _describe_differences(asdict(trained_settings), asdict(settings)):
                raise MindseyeError(f"{self.path / _SETTINGS_FILE} was edited after the run started: {differences}")
        return manifest.env_config, settings

    @contextmanager
    def acquire_lock(
        self,
        env_config: EnvConfig,
        settings: Settings,
        preset: str | None = None,
        overrides: Iterable[str] = (),
        vision_env: str | None = None,
    ) -> Iterator[None]:
        """Lock the directory for this process, and write the manifest and the settings.

        Raises `RunLockedError` if another process holds the lock, and `MindseyeError` as `check_resumable` does.
        """
        self.check_resumable(env_config, settings)  # First, so that no lock file is created in an unrelated directory.
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / _LOCK_FILE).acquire(blocking=False)
        except Timeout:
            raise RunLockedError(
                f"another process is training in {self.path}; if none is, on any host, delete {self.path / _LOCK_FILE}"
            ) from None
        with lock:
            self.check_resumable(env_config, settings)
            vision_env = vision_env or (self.read_manifest().vision_env if self.is_run() else None)
            manifest = Manifest(
                FORMAT_VERSION, env_config.to_storable(), preset, asdict(settings), sorted(overrides), vision_env
            )
            self.write_json(_MANIFEST_FILE, msgspec.to_builtins(manifest))
            write_atomically(self.path / _SETTINGS_FILE, msgspec.toml.encode(asdict(settings)))
            yield

    def check_resumable(self, env_config: EnvConfig, settings: Settings) -> None:
        """Raise `MindseyeError` if an existing run has a different configuration or lacks a required checkpoint."""
        if not (stored_config := self.load_config()):
            return
        stored_env_config, stored_settings = stored_config
        expected = asdict(stored_env_config) | asdict(stored_settings)
        requested = asdict(env_config.to_storable()) | asdict(settings)
        is_scored = self.is_scored(settings)
        expected["generations"] = max(0 if is_scored else self.get_completed_steps("search"), settings.generations)
        if differences := _describe_differences(expected, requested):
            raise MindseyeError(
                f"the settings differ from those of the run in {self.path}: {differences}; "
                "pass the stored settings or none, or use a new --out"
            )
        if not is_scored and (missing_path := self.find_missing_checkpoint()):
            raise MindseyeError(f"{missing_path} is missing, so the run cannot resume; restore it, or use a new --out")

    def get_checkpoint_path(self, stage: str) -> Path:
        return self.path / f"{stage}.safetensors"

    def find_missing_checkpoint(self) -> Path | None:
        """Return the path of a missing checkpoint that a later stage's file depends on, or None."""
        paths = self.get_checkpoint_path("vision"), self.get_checkpoint_path("search"), self.path / AGENT_FILE
        return next((path for path, dependent in pairwise(paths) if dependent.exists() and not path.exists()), None)

    def save_checkpoint(self, stage: str, tree: Tree) -> None:
        write_atomically(self.get_checkpoint_path(stage), pack_tree(stage, tree))

    def load_checkpoint(self, stage: str) -> Tree | None:
        path = self.get_checkpoint_path(stage)
        return unpack_tree(stage, path.read_bytes(), path) if path.exists() else None

    def get_completed_steps(self, stage: str) -> int:
        return (self.load_checkpoint(stage) or {}).get("done", 0)

    def has_vision(self) -> bool:
        """Return True if the vision model is fully trained."""
        stored_config = self.load_config()
        return bool(stored_config and self.get_completed_steps("vision") == stored_config[1].vision_steps)

    def is_scored(self, settings: Settings) -> bool:
        """Return True if the run has completed `settings.generations`, and its score, agent and metrics are valid."""
        try:
            self.read_score()
            unpack_tree("agent", (self.path / AGENT_FILE).read_bytes(), AGENT_FILE)
            return self.read_metrics()[-1]["step"] == settings.generations
        except MindseyeError, FileNotFoundError:
            return False

    def copy_vision(self, source: RunDirectory) -> None:
        """Copy the vision checkpoint of `source`, and its reconstruction image if it has one."""
        with suppress(FileNotFoundError):
            self.save_reconstructions((source.path / RECONSTRUCTIONS_FILE).read_bytes())
        write_atomically(self.get_checkpoint_path("vision"), source.get_checkpoint_path("vision").read_bytes())

    def save_reconstructions(self, png_bytes: bytes) -> None:
        write_atomically(self.path / RECONSTRUCTIONS_FILE, png_bytes)

    def save_agent(self, packed_agent: bytes) -> None:
        """Write the agent file if its content differs, and delete the previous agent's score."""
        path = self.path / AGENT_FILE
        if not path.exists() or path.read_bytes() != packed_agent:
            (self.path / SCORE_FILE).unlink(missing_ok=True)
            write_atomically(path, packed_agent)

    def _create_corruption_error(self, name: str) -> MindseyeError:
        return MindseyeError(f"{self.path / name} is missing or corrupt; rerun the train command to regenerate it")

    def read_score(self) -> dict[str, Any]:
        """Return the test score. Raises `MindseyeError` if its file is missing or corrupt."""
        with suppress(FileNotFoundError, ValueError, TypeError):
            if set(score := json.loads((self.path / SCORE_FILE).read_bytes())) >= _SCORE_KEYS:
                return score
        raise self._create_corruption_error(SCORE_FILE)

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the metrics rows. Raises `MindseyeError` if the file is missing, corrupt or has no validation."""
        with suppress(FileNotFoundError, ValueError, TypeError):
            rows = [json.loads(line) for line in (self.path / _METRICS_FILE).read_bytes().splitlines()]
            if all("step" in row for row in rows) and any("validation" in row for row in rows):
                return rows
        raise self._create_corruption_error(_METRICS_FILE)

    def write_json(self, name: str, value: object) -> None:
        write_atomically(self.path / name, json.dumps(value).encode() + b"\n")

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        write_atomically(self.path / _METRICS_FILE, "".join(json.dumps(row) + "\n" for row in rows).encode())

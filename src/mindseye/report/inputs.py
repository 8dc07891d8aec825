"""Finding finished runs, and grouping those that differ only in their seed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from mindseye.config.settings import Settings
from mindseye.envs.batched_env import BatchedEnv
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.registry import create_batched_env
from mindseye.errors import MindseyeError
from mindseye.models.agent import Agent
from mindseye.models.vision import VisionModel
from mindseye.storage.agent_file import load_agent
from mindseye.storage.run_directory import SCORE_FILE, RunDirectory
from mindseye.study.definition import STUDY_FILE, Claim, read_study
from mindseye.training.vision_stage import load_vision

_MAX_DEPTH = 3


@dataclass
class Run:
    """A finished run, whose files are loaded on first use."""

    run_directory: RunDirectory
    env_config: EnvConfig
    settings: Settings
    measures: dict[str, float] = field(default_factory=dict)
    """The `MEASURES` that apply in its environment, set by `measures.measure_rows`."""

    @cached_property
    def score(self) -> dict[str, Any]:
        return self.run_directory.read_score()

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        return self.run_directory.read_metrics()

    @property
    def search_metrics(self) -> list[dict[str, Any]]:
        return [row for row in self.metrics if row["stage"] == "search"]

    @property
    def best_validation_score(self) -> float:
        return max(row["validation"] for row in self.search_metrics if "validation" in row)

    @cached_property
    def agent(self) -> Agent:
        return load_agent(self.run_directory.path)

    @cached_property
    def vision(self) -> VisionModel:
        return load_vision(self.run_directory)

    @cached_property
    def env(self) -> BatchedEnv:
        return create_batched_env(self.env_config, self.agent.interface)

    @property
    def vision_name(self) -> str:
        return self.settings.vision.upper()


@dataclass
class Row:
    """Runs that differ only in their seed."""

    name: str
    group: str = ""
    published: str = ""
    runs: list[Run] = field(default_factory=list)

    def get_measure_values(self, name: str) -> list[float]:
        """Return the measure `name` of each run for which it is defined."""
        return [value for run in self.runs if not math.isnan(value := run.measures.get(name, math.nan))]


class Comparison(NamedTuple):
    """A claim with the two rows that it names."""

    claim: Claim
    higher: Row
    lower: Row


@dataclass
class ReportInputs:
    """The runs that a report covers. `unfinished` has the names of those that it omits."""

    title: str = ""
    rows: list[Row] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)

    def _load_finished_run(self, path: Path, name: str) -> Run | None:
        """Return the run at `path`, or add `name` to `unfinished` and return None."""
        run_directory = RunDirectory(path)
        if (stored_config := run_directory.load_config()) and (path / SCORE_FILE).exists():
            return Run(run_directory, *stored_config)
        self.unfinished.append(name)
        return None

    def add_study(self, path: Path) -> None:
        study = read_study(path / STUDY_FILE)
        self.title = self.title or study.title
        rows = {row.name: Row(row.name, row.group, row.published) for row in study.rows}
        for row, seed, run_path in study.list_runs(path):
            if run := self._load_finished_run(run_path, f"{row.name}, seed {seed}"):
                rows[row.name].runs.append(run)
        self.rows += [row for row in rows.values() if row.runs]
        self.comparisons += [Comparison(claim, rows[claim.higher], rows[claim.lower]) for claim in study.claims]

    def add_run(self, path: Path, name: str) -> None:
        """Add the run at `path` to the first row that differs from it only in the seed, or else to a new row."""
        if not (run := self._load_finished_run(path, name)):
            return
        for row in self.rows:
            first_run = row.runs[0]
            has_same_settings = replace(first_run.settings, seed=run.settings.seed) == run.settings
            has_new_seed = all(other_run.settings.seed != run.settings.seed for other_run in row.runs)
            if first_run.env_config == run.env_config and has_same_settings and has_new_seed:
                row.name += f", {name}"
                row.runs.append(run)
                return
        self.rows.append(Row(name, runs=[run]))


def _find_runs_and_studies(path: Path, depth: int = 0) -> Iterator[Path]:
    if (path / STUDY_FILE).exists() or RunDirectory(path).is_run():
        yield path
    elif depth < _MAX_DEPTH:
        for child in sorted(path.iterdir()):
            if child.is_dir() and not child.name.startswith("."):
                yield from _find_runs_and_studies(child, depth + 1)


def find_report_inputs(directories: Sequence[Path]) -> ReportInputs:
    """Find the runs and studies at most `_MAX_DEPTH` levels below `directories`.

    Raises `MindseyeError` if one of `directories` has none, or if no run has finished.
    """
    inputs = ReportInputs()
    visited_paths = set()
    for root in directories:
        if not (paths := list(_find_runs_and_studies(root)) if root.is_dir() else []):
            raise MindseyeError(f"{root} contains no mindseye run or study")
        for path in paths:
            if path.resolve() not in visited_paths:
                visited_paths.add(path.resolve())
                if (path / STUDY_FILE).exists():
                    inputs.add_study(path)
                else:
                    inputs.add_run(path, str(path.relative_to(root)) if path != root else root.resolve().name)
    if not inputs.rows:
        raise MindseyeError("none of these runs has finished; run the same train or reproduce command again")
    inputs.title = inputs.title or ", ".join(root.resolve().name for root in directories)
    return inputs


def select_example_rows(rows: Sequence[Row]) -> list[Row]:
    """Return a VAE row, then a GQN row, where they exist: the best by first-seed validation, preferring a memory."""

    def get_sort_key(row: Row) -> tuple[bool, float]:
        return bool(row.runs[0].settings.memory_size), row.runs[0].best_validation_score

    groups = ([row for row in rows if row.runs[0].vision_name == name] for name in ("VAE", "GQN"))
    return [max(group, key=get_sort_key) for group in groups if group]

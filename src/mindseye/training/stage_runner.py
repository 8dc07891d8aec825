"""Running a stage, with its checkpoints, metrics and progress."""

from collections.abc import Callable
from typing import Any, Protocol

from mindseye.progress import show_progress
from mindseye.rollout.shard_cache import CheckpointTimer
from mindseye.rollout.workers import WorkerPool
from mindseye.storage.files import Tree
from mindseye.storage.run_directory import RunDirectory
from mindseye.training.tensorboard_log import open_tensorboard_log

_PROGRESS_LABELS = {"pixel_error": "pixel error", "mean": "score", "validation": "validation"}


class Stage(Protocol):
    """A resumable training loop. `name` identifies its checkpoint and its metrics."""

    name: str
    completed_steps: int
    total_steps: int
    best_agent: bytes
    """The packed agent to save, or empty if there is none yet."""

    def estimate_work(self, step_count: int) -> float:
        """Return the cost of the first `step_count` steps in any unit, for estimating the remaining time."""

    def run_iteration(self) -> dict[str, float]:
        """Advance `completed_steps` by one or more, and return the metrics of those steps."""

    def get_state(self) -> Tree:
        """Return all that the next iteration depends on, except `completed_steps`."""

    def load_state(self, state: Tree) -> None:
        """Restore the result of `get_state`."""


class StageRunner:
    """Runs stages, and writes their checkpoints, metrics and best agent to `run_directory`."""

    def __init__(self, run_directory: RunDirectory, pool: WorkerPool) -> None:
        self._run_directory = run_directory
        self._shard_cache = pool.shard_cache
        # A finished vision stage never reaches `load_state`, so its metrics are read here.
        vision_metrics = (run_directory.load_checkpoint("vision") or {}).get("metrics", [])
        self._metrics: dict[str, list[dict[str, Any]]] = {"vision": vision_metrics, "search": []}

    def load_state(self, stage: Stage) -> None:
        """Restore `stage` from its checkpoint, if it has one."""
        if checkpoint := self._run_directory.load_checkpoint(stage.name):
            stage.load_state(checkpoint["state"])
            stage.completed_steps = checkpoint["done"]
            self._metrics[stage.name] = checkpoint["metrics"]
            self._write_outputs(stage)  # The process may have been killed directly after saving the checkpoint.

    def run_until(self, stage: Stage, stop_step: int) -> None:
        """Run `stage` until it has completed `stop_step` steps, with periodic checkpoints and a final one."""
        if stage.completed_steps >= stop_step:
            return
        progress_values: dict[str, float] = {}
        timer = CheckpointTimer()
        initial_work = stage.estimate_work(stage.completed_steps)
        with (
            show_progress(stage.name, initial_work, stage.estimate_work(stop_step)) as update_progress,
            open_tensorboard_log(self._run_directory.path, stage.name, stage.completed_steps) as log_metrics,
        ):
            while stage.completed_steps < stop_step:
                metrics = stage.run_iteration()
                is_checkpoint_due = timer.record_step()
                step = stage.completed_steps
                row = {"stage": stage.name, "step": step, "seconds": round(timer.step_seconds, 3), **metrics}
                self._metrics[stage.name].append(row)
                log_metrics(step, metrics)
                if is_checkpoint_due or step == stop_step:
                    self._save_checkpoint(stage)
                    timer.record_checkpoint()
                elif self._shard_cache:
                    self._shard_cache.discard_unsaved()
                progress_values |= {label: metrics[name] for name, label in _PROGRESS_LABELS.items() if name in metrics}
                summary = ", ".join(f"{label} {value:.1f}" for label, value in progress_values.items())
                update_progress(stage.estimate_work(step), f"{step}/{stage.total_steps}  {summary}")

    def add_missing_metric(self, stage: Stage, name: str, compute_value: Callable[[], float]) -> None:
        """Add the metric `name` to the stage's last row and save a checkpoint, unless that row has it."""
        if name not in (row := self._metrics[stage.name][-1]):
            row[name] = compute_value()
            self._save_checkpoint(stage)

    def _save_checkpoint(self, stage: Stage) -> None:
        checkpoint = {"state": stage.get_state(), "done": stage.completed_steps, "metrics": self._metrics[stage.name]}
        self._run_directory.save_checkpoint(stage.name, checkpoint)
        self._write_outputs(stage)
        if self._shard_cache:
            self._shard_cache.clear()

    def _write_outputs(self, stage: Stage) -> None:
        if stage.best_agent:
            self._run_directory.save_agent(stage.best_agent)
        self._run_directory.write_metrics([row for rows in self._metrics.values() for row in rows])

"""Caching the shards that finished since the last checkpoint, so that a killed generation or test loses little work."""

import hashlib
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from mindseye.rollout.results import PolicySamples, RolloutResult, Trajectory
from mindseye.storage.files import pack_tree, unpack_tree, write_atomically

CHECKPOINT_SECONDS = 20


class CheckpointTimer:
    """Schedules checkpoints at most `CHECKPOINT_SECONDS` apart, assuming that each step takes as long as the last."""

    def __init__(self) -> None:
        self._checkpoint_time = self._step_end_time = time.monotonic()
        self.step_seconds = 0.0

    def record_step(self) -> bool:
        """Record the end of a step. Return True if a checkpoint is due."""
        now = time.monotonic()
        self.step_seconds = now - self._step_end_time
        self._step_end_time = now
        return now + self.step_seconds - self._checkpoint_time > CHECKPOINT_SECONDS

    def record_checkpoint(self) -> None:
        """Record that the last step has been saved."""
        self._checkpoint_time = self._step_end_time


class ShardCache:
    """A resumed run requests the same shards again, so each result is keyed by a hash of all its inputs."""

    def __init__(self, run_directory: Path) -> None:
        self._directory = run_directory / "shards"
        self._lock = threading.Lock()
        self._unsaved_results: dict[str, RolloutResult] = {}
        self._is_checkpoint_overdue = False
        """While True, which lasts until `clear`, each result is saved as soon as its shard finishes."""
        self._timer = CheckpointTimer()

    def get_or_submit(
        self, submit_shard: Callable[[], Future[RolloutResult]], *key_parts: bytes
    ) -> Future[RolloutResult]:
        """Return a future of the result saved for `key_parts`, or call `submit_shard` and cache its result."""
        key = hashlib.sha256(b"".join([*key_parts, repr(RolloutResult._fields).encode()])).hexdigest()
        path = self._directory / key
        cached_future = Future[RolloutResult]()
        if path.exists():
            result = RolloutResult(**unpack_tree("shard", path.read_bytes(), path))
            trajectories = [Trajectory(*trajectory) for trajectory in result.trajectories]
            policy_samples = [PolicySamples(*samples) for samples in result.policy_samples]
            cached_future.set_result(result._replace(trajectories=trajectories, policy_samples=policy_samples))
            return cached_future

        def forward_result(shard_future: Future[RolloutResult]) -> None:
            try:
                self._add_result(key, shard_future.result())
            except BaseException as error:
                cached_future.set_exception(error)
            else:
                cached_future.set_result(shard_future.result())

        submit_shard().add_done_callback(forward_result)
        return cached_future

    def _add_result(self, key: str, result: RolloutResult) -> None:
        with self._lock:
            self._unsaved_results[key] = result
            self._is_checkpoint_overdue |= self._timer.record_step()
            if self._is_checkpoint_overdue:
                self._directory.mkdir(exist_ok=True)
                for unsaved_key, unsaved_result in self._unsaved_results.items():
                    write_atomically(self._directory / unsaved_key, pack_tree("shard", unsaved_result._asdict()))
                self._unsaved_results = {}

    def discard_unsaved(self) -> None:
        """Release the results of a finished generation. A resumed run repeats at most `CHECKPOINT_SECONDS` of them."""
        with self._lock:
            self._unsaved_results = {}

    def clear(self) -> None:
        """Delete all results. Call this once a checkpoint or the score supersedes them."""
        with self._lock:
            self._unsaved_results = {}
            self._is_checkpoint_overdue = False
            self._timer = CheckpointTimer()
            shutil.rmtree(self._directory, ignore_errors=True)

"""The default run's critical path on more cores than this machine may have.

The tasks run sequentially in this process and are timed. A virtual clock then schedules those durations on the given
cores, and all code outside a task is serial. The projection excludes start-up and contention for memory bandwidth.
"""

import heapq
import pickle
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mindseye.bench import Measurement
from mindseye.bench.default_agent import DEFAULT_SETTINGS, load_trained_agent
from mindseye.bench.training import FineTuningSearch
from mindseye.envs.racing.env import BatchedRacingEnv
from mindseye.optimizers.cmaes import compute_trial_counts, is_scouting_due
from mindseye.rollout.runner import RolloutRunner
from mindseye.rollout.workers import WorkerPool
from mindseye.training.factories import create_agent
from mindseye.training.search_stage import SearchStage, is_validation_due
from mindseye.training.vision_stage import VisionStage

CORE_COUNTS = 2, 8, 16
_ROUND_COUNT = 3
_GIL_FRACTION = 0.1  # Of a vision shard's time, as sampled by `py-spy record --gil`.


class VirtualExecutor(Executor):
    """Runs each task synchronously, and tracks when it would have finished on `core_count` cores.

    With `processes`, the caller's time includes pickling each task and its result. With threads, the part of each
    task that holds the GIL runs first, and cannot overlap that of another task.
    """

    def __init__(self, core_count: int, processes: bool, clock: Callable[[], float] = time.perf_counter) -> None:
        self._core_count = core_count
        self._uses_processes = processes
        self._clock = clock
        self._core_free_times = [0.0] * core_count
        self._gil_free_time = 0.0
        self._offset = 0.0  # The caller's virtual time minus the real time.

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future:
        if self._uses_processes:
            arguments = pickle.loads(pickle.dumps(arguments))
        start_time = self._clock()
        result = function(*arguments, **options)
        seconds = self._clock() - start_time
        virtual_start_time = max(self._core_free_times[0], self._gil_free_time, start_time + self._offset)
        self._gil_free_time = virtual_start_time + (0 if self._uses_processes else _GIL_FRACTION * seconds)
        finish_time = virtual_start_time + seconds
        heapq.heapreplace(self._core_free_times, finish_time)
        self._offset -= seconds
        if self._uses_processes:
            result = pickle.loads(pickle.dumps(result))
        future = _VirtualFuture(partial(self._wait_until, finish_time))
        future.set_result(result)
        return future

    def _wait_until(self, finish_time: float) -> None:
        self._offset = max(self._offset, finish_time - self._clock())

    def measure_seconds(self, function: Callable[[], object]) -> float:
        """Return the critical path of `function`, or its total time divided by the core count if that is longer."""
        start_time = self._clock()
        self._core_free_times = [0.0] * self._core_count
        self._gil_free_time = 0.0
        self._offset = -start_time
        function()
        end_time = self._clock()
        return max(end_time + self._offset, (end_time - start_time) / self._core_count)


class _VirtualFuture(Future):
    """Advances the caller's virtual time to the task's finish time when the result is read."""

    def __init__(self, advance_clock: Callable[[], None]) -> None:
        super().__init__()
        self._advance_clock = advance_clock

    def result(self, timeout: float | None = None) -> Any:
        self._advance_clock()
        return super().result(timeout)


def _create_projection(core_count: int) -> Callable[[], tuple[float, float]]:
    """Return a function that times a few steps, and returns the projected seconds of vision and of search."""
    settings = DEFAULT_SETTINGS
    trained_agent = load_trained_agent()
    thread_executor = VirtualExecutor(core_count, processes=False)
    process_executor = VirtualExecutor(core_count, processes=True)
    pool = WorkerPool(process_executor, core_count)
    runner = RolloutRunner(pool, trained_agent.env_config, settings.shard_episodes)
    vision_stage = VisionStage(settings, BatchedRacingEnv(), thread_executor)
    # The first generations of a real search: short episodes, with the memory training concurrently.
    agent = create_agent(trained_agent.env_config, settings)
    agent.encoder.load_state_dict(trained_agent.encoder.state_dict())
    early_search = SearchStage(replace(settings, ramp_generations=10**6), agent, runner)
    for _ in range(4):
        early_search.run_iteration()
    late_search = FineTuningSearch(pool)
    late_trial_counts = compute_trial_counts(settings, np.arange(settings.memory_generations, settings.generations))
    trial_count = round(late_trial_counts.mean())
    generations = range(1, settings.generations + 1)
    scouting_count = sum(is_scouting_due(settings, generation) for generation in generations)
    validation_count = sum(is_validation_due(settings, generation) for generation in generations)
    evaluation_episode_count = settings.test_episodes + settings.validation_episodes * validation_count

    def measure_evaluation(episode_count: int) -> float:
        controllers = trained_agent.weights.numpy()[None]
        seeds = np.arange(episode_count)
        return process_executor.measure_seconds(partial(runner.run_episodes, trained_agent, controllers, seeds))

    def project_seconds() -> tuple[float, float]:
        vision_step_seconds = thread_executor.measure_seconds(lambda: list(map(vision_stage.train_step, range(4)))) / 4
        early_seconds = process_executor.measure_seconds(early_search.run_iteration)
        late_seconds = process_executor.measure_seconds(partial(late_search.run_generation, trial_count))
        trial_seconds = late_seconds / trial_count
        search_seconds = settings.memory_generations * early_seconds + late_trial_counts.sum() * trial_seconds
        search_seconds += scouting_count * measure_evaluation(settings.scout_episodes)
        search_seconds += measure_evaluation(evaluation_episode_count // 2) * 2
        return settings.vision_steps * vision_step_seconds, search_seconds

    return project_seconds


def run_benchmarks(core_count: int) -> Iterator[Measurement]:
    """Yield a projection for each of `CORE_COUNTS`. It does not depend on `core_count`."""
    projections = [_create_projection(virtual_core_count) for virtual_core_count in CORE_COUNTS]
    seconds = np.median([[project_seconds() for project_seconds in projections] for _ in range(_ROUND_COUNT)], 0)
    for virtual_core_count, (vision_seconds, search_seconds) in zip(CORE_COUNTS, seconds.tolist(), strict=True):
        workload = f"projected critical path of the default run, {virtual_core_count} cores"
        yield Measurement(f"{workload}, vision", "s", vision_seconds)
        yield Measurement(f"{workload}, search and test", "s", search_seconds)
        if virtual_core_count != CORE_COUNTS[0]:
            total_seconds = vision_seconds + search_seconds
            yield Measurement(workload, "s", total_seconds, f"{CORE_COUNTS[0]} cores", seconds[0].sum().item())

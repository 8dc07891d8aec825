"""The throughput of the default search, centered on a trained controller so that the cars complete laps."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mindseye.bench import Measurement
from mindseye.bench.default_agent import DEFAULT_SETTINGS, load_trained_agent
from mindseye.bench.peers import ENVPOOL
from mindseye.bench.simulators import compare_with_envpool
from mindseye.bench.timing import Timer
from mindseye.config.compute import ComputeOptions
from mindseye.optimizers.evolution_strategy import EvolutionStrategy
from mindseye.optimizers.fitness import compute_fitness
from mindseye.rollout.devices import Devices
from mindseye.rollout.runner import RolloutRunner
from mindseye.rollout.workers import WorkerPool, open_worker_pool

_GENERATION_COUNT = 3


class FineTuningSearch:
    """CMA-ES with a small step size, centered on a trained controller."""

    def __init__(self, pool: WorkerPool, population: int = DEFAULT_SETTINGS.population) -> None:
        self._settings = replace(DEFAULT_SETTINGS, sigma=0.03, population=population)
        self._agent = load_trained_agent()
        self._strategy = EvolutionStrategy(self._agent.controller.size, self._settings, 0)
        self._runner = RolloutRunner(pool, self._agent.env_config, self._settings.shard_episodes)

    def run_generation(self, trial_count: int = DEFAULT_SETTINGS.trials) -> float:
        """Run `trial_count` episodes per candidate, update CMA-ES, and return the number of simulated frames."""
        steps = self._strategy.ask()
        generation = self._strategy.generation
        candidates = self._agent.weights.numpy() + steps
        seeds = generation * trial_count + np.arange(trial_count)
        result = self._runner.run_episodes(self._agent, candidates, seeds, self._settings.patience)
        returns = result.returns.reshape(len(steps), -1)
        self._strategy.tell(steps, compute_fitness(returns, candidates, self._settings, generation))
        return result.outcomes["frames"].sum()

    def measure_frame_rate(self, trial_count: int = DEFAULT_SETTINGS.trials) -> float:
        """Return the simulated frames per second over a few generations."""
        with Timer() as timer:
            frame_count = sum(self.run_generation(trial_count) for _ in range(_GENERATION_COUNT))
        return frame_count / timer.seconds


def run_benchmarks(core_count: int) -> Iterator[Measurement]:
    workload = f"the default search, {core_count} cores"
    with (
        open_worker_pool(ComputeOptions(core_count), Devices()) as pool,
        open_worker_pool(ComputeOptions(1), Devices()) as single_worker_pool,
    ):
        search = FineTuningSearch(pool)
        single_worker_search = FineTuningSearch(single_worker_pool)
        search.run_generation()  # Starts the workers and compiles the kernels.
        frame_rate, peer_rate = compare_with_envpool(search.measure_frame_rate, core_count)
        yield Measurement(workload, "frames/s", frame_rate, f"{ENVPOOL} with no network", peer_rate)
        if core_count > 1:
            frame_rate = search.measure_frame_rate()
            yield Measurement(workload, "frames/s", frame_rate, "one worker", single_worker_search.measure_frame_rate())

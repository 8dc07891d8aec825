"""Measure the time that Dask adds to a generation, with a cluster on the loopback interface.

Each episode ends at its first decision without a reward, so that simulation takes almost no time.
"""

import argparse

import numpy as np

import mindseye
from mindseye.bench.timing import Timer
from mindseye.config.compute import ComputeOptions
from mindseye.errors import import_optional
from mindseye.rollout.devices import Devices
from mindseye.rollout.runner import RolloutRunner
from mindseye.rollout.workers import open_worker_pool

_WORKER_COUNT = 2
_WARM_UP_GENERATION_COUNT = 2


def measure_generation_seconds(cluster_address: str | None, shard_count: int, generation_count: int) -> float:
    """Return the median duration of a generation of one-episode shards. With no address, local workers run them."""
    agent = mindseye.load("racing-gqn")
    controllers = np.zeros((shard_count, agent.controller.size), np.float32)
    seeds = np.zeros(1, int)
    durations = []
    with open_worker_pool(ComputeOptions(_WORKER_COUNT, "cpu", cluster_address), Devices()) as pool:
        runner = RolloutRunner(pool, agent.env_config, shard_episodes=1)
        for generation in range(_WARM_UP_GENERATION_COUNT + generation_count):
            agent.weights[0] = generation  # Invalidates the workers' cached agent, as training the memory does.
            with Timer() as timer:
                runner.run_episodes(agent, controllers, seeds, reward_timeout=1)
            durations.append(timer.seconds)
    return float(np.median(durations[_WARM_UP_GENERATION_COUNT:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, nargs="+", default=[2, 200], metavar="N", help="shards per generation")
    parser.add_argument("--generations", type=int, default=6, metavar="N", help="number of timed generations")
    arguments = parser.parse_args()
    if (smallest_count := min(arguments.generations, *arguments.shards)) < 1:
        parser.error(f"--shards or --generations is {smallest_count}; expected at least 1")
    distributed = import_optional("distributed", "cluster")
    with distributed.LocalCluster(
        n_workers=_WORKER_COUNT, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        for shard_count in arguments.shards:
            local_ms = 1000 * measure_generation_seconds(None, shard_count, arguments.generations)
            dask_ms = 1000 * measure_generation_seconds(cluster.scheduler_address, shard_count, arguments.generations)
            print(f"{shard_count} shards: {local_ms:.0f} ms on local workers, {dask_ms:.0f} ms on Dask")


if __name__ == "__main__":
    main()

"""Splitting episodes into shards, and running those on a worker pool."""

import hashlib
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from mindseye.envs.env_config import EnvConfig
from mindseye.envs.registry import create_batched_env, create_cuda_simulator, get_definition
from mindseye.models.agent import Agent
from mindseye.models.compiled_agent import compile_agent, is_batch_invariant
from mindseye.models.vision import VisionFactory
from mindseye.rollout.devices import CPU
from mindseye.rollout.encoded_env import CudaEncodedEnv, EncodedEnv
from mindseye.rollout.loop import LatentEnv, run_rollout
from mindseye.rollout.results import RolloutResult
from mindseye.rollout.workers import WorkerPool, set_single_threaded
from mindseye.storage.agent_file import pack_agent, unpack_agent

_FIXED_PARALLELISM = 16  # Stands in for the worker count where the split into shards can change a result.
_MAX_SPLIT_FACTOR = 32  # A smaller part of `shard_episodes` would spend nearly all of its time in the interpreter.
_GPU_BATCH_FACTOR = 128  # A GPU's batch, in units of the encoder's batch on a CPU. This bounds its activations.


class Shard(NamedTuple):
    env_config: EnvConfig
    controllers: np.ndarray
    seeds: np.ndarray
    reward_timeout: int
    record: bool
    vision_model: VisionFactory | None
    device: torch.device


def _prepare_agent(packed_agent: bytes, vision_model: VisionFactory | None, device: torch.device) -> Agent:
    if torch.get_num_threads() > 1:  # A cluster's worker, which this package did not start.
        set_single_threaded()
    agent = unpack_agent(packed_agent, "the agent", vision_model)
    return compile_agent(agent) if device == CPU else agent.to(device)


class _WorkerCache(threading.local):
    """A worker's most recent agent and environment. Threads must share neither."""

    def __init__(self) -> None:
        self.get_agent = lru_cache(1)(_prepare_agent)
        self.get_batched_env = lru_cache(1)(create_batched_env)
        self.get_cuda_simulator = lru_cache(1)(create_cuda_simulator)


worker_cache = _WorkerCache()


def run_shard(packed_agent: bytes, shard: Shard) -> RolloutResult:
    agent = worker_cache.get_agent(packed_agent, shard.vision_model, shard.device)
    env: LatentEnv
    if shard.device == CPU:
        env = EncodedEnv(worker_cache.get_batched_env(shard.env_config, agent.interface), agent)
    else:
        env = CudaEncodedEnv(worker_cache.get_cuda_simulator(shard.env_config, agent.interface, shard.device), agent)
    return run_rollout(agent, env, shard.controllers, shard.seeds, shard.reward_timeout, shard.record)


@dataclass(frozen=True)
class RolloutRunner:
    """Runs episodes of one environment, with results that do not depend on the number of workers."""

    pool: WorkerPool
    env_config: EnvConfig
    shard_episodes: int
    """The most episodes in one shard on a CPU."""

    def split_episodes(self, agent: Agent, episode_count: int) -> list[np.ndarray]:
        """Return each shard's episode indices. Every worker gets the same number of shards."""
        if self.pool.rollout_device != CPU:
            shard_count = -(-episode_count // (_GPU_BATCH_FACTOR * agent.encoder.batch_size))
        else:
            parallelism = self.pool.workers if is_batch_invariant(agent) else _FIXED_PARALLELISM
            shard_count = parallelism * -(-episode_count // (parallelism * self.shard_episodes))
            min_size = -(-self.shard_episodes // _MAX_SPLIT_FACTOR)
            shard_count = min(shard_count, -(-episode_count // min_size))
        return np.array_split(np.arange(episode_count), shard_count)

    def warm_up(self, agent: Agent, episode_count: int) -> None:
        """Start the workers that `episode_count` episodes need, and compile their kernels, in the background."""
        has_numba_kernels = get_definition(self.env_config.env).has_numba_kernels
        if has_numba_kernels and self.pool.workers > 1:  # One worker compiles; the others read its cache.
            controllers = agent.weights.numpy(force=True)[None]
            shard = Shard(self.env_config, controllers, np.zeros(1, np.int64), 1, False, agent.vision_model, CPU)
            self.pool.executor.submit(run_shard, pack_agent(agent), shard)
        for _ in self.split_episodes(agent, episode_count)[1 : self.pool.workers]:
            self.pool.executor.submit(int)

    def submit(
        self, agent: Agent, candidates: np.ndarray, seeds: np.ndarray, reward_timeout: int = 0, record: bool = False
    ) -> list[Future[RolloutResult]]:
        """Start every candidate on every seed. Episodes are ordered by candidate, then seed."""
        return self.submit_pairs(agent, candidates, np.tile(seeds, (len(candidates), 1)), reward_timeout, record)

    def submit_pairs(
        self, agent: Agent, candidates: np.ndarray, seeds: np.ndarray, reward_timeout: int, record: bool
    ) -> list[Future[RolloutResult]]:
        """Start each candidate on its own row of `seeds` (candidates, trials)."""
        pool, packed_agent = self.pool, pack_agent(agent)
        shared_agent: Any = pool.share(packed_agent)
        options = reward_timeout, record, agent.vision_model, pool.rollout_device
        agent_digest = hashlib.sha256(packed_agent).digest()
        futures = []
        for indices in self.split_episodes(agent, seeds.size):
            controllers = select_controllers(candidates, indices // seeds.shape[1])
            shard = Shard(self.env_config, controllers, seeds.flat[indices], *options)
            start = partial(pool.rollout_executor.submit, run_shard, shared_agent, shard)
            key = (
                agent_digest,
                shard.controllers.tobytes(),
                shard.seeds.tobytes(),
                f"{reward_timeout} {record}".encode(),
            )
            futures.append(pool.shard_cache.get_or_submit(start, *key) if pool.shard_cache else start())
        return futures

    def run_episodes(
        self, agent: Agent, candidates: np.ndarray, seeds: np.ndarray, reward_timeout: int = 0
    ) -> RolloutResult:
        return gather_results(self.submit(agent, candidates, seeds, reward_timeout))


def select_controllers(candidates: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `candidates[indices]`, or a single candidate as it is, since `run_rollout` broadcasts that."""
    return candidates[indices] if len(candidates) > 1 else candidates


def gather_results(futures: list[Future[RolloutResult]]) -> RolloutResult:
    """Wait for the shards, and join their results in order."""
    return RolloutResult.join([future.result() for future in futures])

"""Evaluating a trained agent on complete episodes, with no reward timeout."""

import math
from concurrent.futures import Future, as_completed
from typing import Any

import numpy as np

from mindseye.config.seeds import FIRST_TEST_SEED
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.registry import create_batched_env, get_definition
from mindseye.models.agent import Agent
from mindseye.progress import show_progress
from mindseye.rollout.results import RolloutResult
from mindseye.rollout.runner import RolloutRunner, gather_results
from mindseye.rollout.workers import WorkerPool

_Z_95 = 1.96


def submit_episodes(
    agent: Agent, env_config: EnvConfig, seeds: np.ndarray, pool: WorkerPool, record: bool = False
) -> list[Future[RolloutResult]]:
    """Start one episode for each of `seeds`, and return a future for each shard. `record` keeps the trajectories."""
    # Creating the environment here rejects an unknown one before any worker starts.
    runner = RolloutRunner(pool, env_config, create_batched_env(env_config, agent.interface).batch_size)
    return runner.submit(agent, agent.weights.numpy(force=True)[None], seeds, 0, record)


def _run_episodes(agent: Agent, env_config: EnvConfig, seeds: np.ndarray, pool: WorkerPool) -> RolloutResult:
    futures = submit_episodes(agent, env_config, seeds, pool)
    episode_count = 0
    return_sum = 0.0
    with show_progress("rollout", 0, len(seeds)) as update_progress:
        for future in as_completed(futures):
            returns = future.result().returns
            episode_count += len(returns)
            return_sum += returns.sum()
            update_progress(episode_count, f"{episode_count} episodes, mean {return_sum / episode_count:.1f}")
    return gather_results(futures)


def score_agent(agent: Agent, env_config: EnvConfig, seeds: np.ndarray, pool: WorkerPool) -> dict[str, Any]:
    """Run one episode for each of `seeds`, and return the content of `score.json`.

    `ci95` is the half-width of the mean's normal 95% confidence interval. For one episode, it and `std` are 0.
    """
    result = _run_episodes(agent, env_config, seeds, pool)
    returns = result.returns
    std = float(returns.std(ddof=1)) if len(returns) > 1 else 0.0
    definition = get_definition(env_config.env)
    uses_training_layouts = definition.shares_layouts(env_config, agent.env_config)
    return {
        "env": env_config.env,
        "episodes": len(returns),
        "seed": int(seeds[0]),
        "test_seeds": bool(seeds.min() >= FIRST_TEST_SEED),
        "mean": float(returns.mean()),
        "std": std,
        "ci95": _Z_95 * std / math.sqrt(len(returns)),
        "median": float(np.median(returns)),
        **{name: float(values.mean()) for name, values in result.outcomes.items()},
        **({"training_layouts": True} if uses_training_layouts else {}),
        "baselines": definition.compute_baselines(env_config, seeds),
        "returns": returns.tolist(),
    }

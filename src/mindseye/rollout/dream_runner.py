"""Choosing the start states of dreams, and running dreams on a worker pool."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from mindseye.config.settings import DreamSettings
from mindseye.models.agent import Agent
from mindseye.models.vision import VisionFactory
from mindseye.rollout.dream_env import DreamEnv, DreamStartStates, compute_dream_start_states
from mindseye.rollout.loop import run_rollout
from mindseye.rollout.results import RolloutResult, Trajectory
from mindseye.rollout.runner import RolloutRunner, select_controllers, worker_cache
from mindseye.storage.agent_file import pack_agent

DREAMS_PER_SHARD = 1024  # A larger batch would not fit in the CPU's cache.
_RECENT_EPISODE_COUNT = 256


def _run_dreams(
    packed_agent: bytes,
    starts: DreamStartStates,
    controllers: np.ndarray,
    start_indices: np.ndarray,
    reward_cap: float,
    record: bool,
    vision_model: VisionFactory | None,
    device: torch.device,
) -> RolloutResult:
    agent = worker_cache.get_agent(packed_agent, vision_model, device)
    return run_rollout(agent, DreamEnv(agent, starts, reward_cap), controllers, start_indices, record=record)


def sample_start_points(
    trajectories: Sequence[Trajectory], seeds: np.ndarray, settings: DreamSettings
) -> list[tuple[Trajectory, int]]:
    """Return a trajectory and a decision's index for each seed.

    With probability `dream_hard_share` it is shortly before the last positive reward of a recent episode with a low
    return. Such states are rare, and dominate the mean return. Otherwise it is uniform over all decisions.
    """
    lengths = np.array([len(trajectory.rewards) for trajectory in trajectories])
    recent = trajectories[-_RECENT_EPISODE_COUNT:]
    worse_half = sorted(recent, key=lambda trajectory: trajectory.rewards.sum())[: (len(recent) + 1) // 2]
    start_points = []
    for rng in map(np.random.default_rng, seeds):
        if rng.random() < settings.dream_hard_share:
            trajectory = worse_half[rng.integers(len(worse_half))]
            last_reward_index = np.flatnonzero(trajectory.rewards > 0).max(initial=0)
            start = max(int(last_reward_index - settings.dream_length * rng.uniform(0.25, 1)), 0)
        else:
            trajectory = trajectories[rng.choice(len(trajectories), p=lengths / lengths.sum())]
            start = int(rng.integers(len(trajectory.rewards)))
        start_points.append((trajectory, start))
    return start_points


@dataclass(frozen=True)
class DreamRunner(RolloutRunner):
    """Runs dreams in place of episodes. A seed selects a start point in `get_trajectories()`."""

    settings: DreamSettings
    get_trajectories: Callable[[], Sequence[Trajectory]]

    def submit(
        self, agent: Agent, candidates: np.ndarray, seeds: np.ndarray, reward_timeout: int = 0, record: bool = False
    ) -> list[Future[RolloutResult]]:
        start_points = sample_start_points(self.get_trajectories(), seeds, self.settings)
        starts = compute_dream_start_states(agent, start_points, self.settings.dream_length)
        packed_agent: Any = self.pool.share(pack_agent(agent))
        run_dreams = partial(
            _run_dreams,
            reward_cap=self.settings.dream_reward_cap,
            record=record and agent.architecture.optimizer == "ppo",  # Nothing else trains on dreams.
            vision_model=agent.vision_model,
            device=self.pool.rollout_device,
        )
        return [
            self.pool.rollout_executor.submit(
                run_dreams,
                packed_agent,
                starts,
                select_controllers(candidates, indices // len(seeds)),
                indices % len(seeds),
            )
            for indices in self.split_episodes(agent, len(candidates) * len(seeds))
        ]

"""The one rollout loop, for training, evaluation, dreams and videos, on a CPU or a GPU.

Its state is tensors with an active mask, which each decision updates in place. A GPU replays the decision as a CUDA
graph, so it keeps every row. A CPU drops the rows of finished episodes.
"""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from mindseye.models.actor_critic import ActorCritic
from mindseye.models.agent import Agent, AgentState
from mindseye.models.noise import Noise
from mindseye.rollout.cuda_graph import CudaGraphFunction
from mindseye.rollout.recorder import TrajectoryRecorder
from mindseye.rollout.results import RolloutResult

_SYNC_INTERVAL = 8  # Decisions between reads of the active mask, each of which waits for the GPU.


class LatentEnv(Protocol):
    """A batch of episodes that yields latents and rewards, as tensors on the agent's device.

    `env_indices` are indices into the seeds of the last reset. On a CPU, `active_mask` is all True.
    """

    max_decisions: int

    def reset(self, seeds: np.ndarray) -> AgentState:
        """Start one episode for each seed, and return the agent's initial state."""

    def observe(self, env_indices: Tensor, active_mask: Tensor, noise: Noise) -> Tensor:
        """Return the latents (rows, latents)."""

    def step(self, env_indices: Tensor, active_mask: Tensor, state: AgentState) -> tuple[Tensor, Tensor]:
        """Apply `state.action`. Return float64 rewards, 0 in inactive rows, and whether each episode has ended."""

    def compute_timeout_penalty(self, env_indices: np.ndarray) -> np.ndarray:
        """Return the reward that each episode would accumulate until its time limit with no progress."""

    def get_terminated(self) -> np.ndarray:
        """Return, for each episode, whether it reached a terminal state. A time limit is not one."""

    def get_outcomes(self) -> dict[str, np.ndarray]:
        """Return the metrics that are reported beside each episode's return."""


class _Totals(NamedTuple):
    """Each tensor has one element for each episode."""

    returns: Tensor
    positive_returns: Tensor
    decision_counts: Tensor
    decisions_to_timeout: Tensor
    ended: Tensor

    @classmethod
    def create(cls, episode_count: int, device: torch.device) -> _Totals:
        dtypes = torch.float64, torch.float64, torch.int64, torch.int64, torch.bool
        return cls(*(torch.zeros(episode_count, dtype=dtype, device=device) for dtype in dtypes))


class _Rollout:
    def __init__(
        self,
        agent: Agent,
        env: LatentEnv,
        controllers: np.ndarray,
        seeds: np.ndarray,
        reward_timeout: int,
        recorder: TrajectoryRecorder | None,
    ) -> None:
        device = agent.weights.device
        self._agent = agent
        self._env = env
        self._recorder = recorder
        self._stop_index = agent.controller.stop_index if isinstance(agent.controller, ActorCritic) else None
        self._reward_timeout = reward_timeout
        self._state = env.reset(seeds)
        self._controllers = torch.tensor(controllers).to(agent.weights)
        self._env_indices = torch.arange(len(seeds), device=device)
        self.active_mask = torch.ones(len(seeds), dtype=torch.bool, device=device)
        self._totals = _Totals.create(len(seeds), device)
        self._totals.decisions_to_timeout.fill_(reward_timeout)
        self._one = torch.ones((), dtype=torch.int64, device=device)  # A Python scalar is converted at every call.
        self.final_totals = _Totals.create(len(seeds), device)

    def run_decision(self) -> None:
        """Observe, act and step once. This copies nothing to or from the host, so a CUDA graph can capture it."""
        state, totals, active_mask = self._state, self._totals, self.active_mask
        latents = self._env.observe(self._env_indices, active_mask, state.noise)
        next_state = self._agent.compute_action(latents, state, self._controllers)
        rewards, ended = self._env.step(self._env_indices, active_mask, next_state)
        if self._recorder:
            indices = self._env_indices, totals.decision_counts
            self._recorder.add_decision(indices, latents, next_state, rewards, active_mask)
        for tensor, next_tensor in zip(state.get_tensors(), next_state.get_tensors(), strict=True):
            if next_tensor is not tensor:
                tensor.copy_(next_tensor)
        if self._recorder and self._stop_index is not None:  # Nothing after a stop is worth recording.
            ended = ended | (active_mask & (state.action[:, self._stop_index] < 0))
        positive_rewards = rewards.relu()
        totals.returns.add_(rewards)
        totals.positive_returns.add_(positive_rewards)
        totals.decision_counts.add_(active_mask)
        totals.ended.logical_or_(ended)
        active_mask.masked_fill_(ended, False)
        if self._reward_timeout:
            totals.decisions_to_timeout.sub_(self._one).masked_fill_(positive_rewards.bool(), self._reward_timeout)
            active_mask.logical_and_(totals.decisions_to_timeout)

    def drop_finished(self) -> None:
        """Copy all rows to `final_totals`, and keep the active rows alone."""
        for final_values, values in zip(self.final_totals, self._totals, strict=True):
            final_values.index_copy_(0, self._env_indices, values)
        rows = self.active_mask.nonzero()[:, 0]
        self._totals = _Totals(*(values.index_select(0, rows) for values in self._totals))
        self._state = self._state.select(rows)
        if len(self._controllers) > 1:
            self._controllers = self._controllers.index_select(0, rows)
        self._env_indices = self._env_indices.index_select(0, rows)
        self.active_mask = self.active_mask.index_select(0, rows)


@torch.inference_mode()
def run_rollout(
    agent: Agent,
    env: LatentEnv,
    controllers: np.ndarray,
    seeds: np.ndarray,
    reward_timeout: int = 0,
    record: bool = False,
) -> RolloutResult:
    """Run episode i on `seeds[i]` with `controllers[i]`, or with its only row, in one batch on the agent's device.

    If `reward_timeout` is above 0, that many consecutive decisions without a positive reward end an episode, and its
    return includes the environment's timeout penalty. If `record` is True, the result has trajectories.
    """
    recorder = TrajectoryRecorder(agent, len(seeds), env.max_decisions) if record else None
    rollout = _Rollout(agent, env, controllers, seeds, reward_timeout, recorder)
    on_cpu = agent.weights.is_cpu
    # A custom encoder may read values on the host, which a graph cannot capture.
    use_graph = not (on_cpu or agent.vision_model)
    run_decision = CudaGraphFunction(rollout.run_decision) if use_graph else rollout.run_decision
    for decision_index in range(env.max_decisions):
        if recorder:
            recorder.reserve(decision_index)
        run_decision()
        if on_cpu and False in rollout.active_mask.tolist():
            rollout.drop_finished()
            if not len(rollout.active_mask):
                break
        elif not on_cpu and decision_index % _SYNC_INTERVAL == 0 and not rollout.active_mask.any():
            break
    rollout.drop_finished()

    returns, positive_returns, decision_counts, _, ended = (values.numpy(force=True) for values in rollout.final_totals)
    timed_out = np.flatnonzero(~ended)
    returns[timed_out] += env.compute_timeout_penalty(timed_out)
    result = RolloutResult(returns, positive_returns, decision_counts, env.get_outcomes(), [], [], np.zeros(()))
    return recorder.add_to_result(result, env.get_terminated()) if recorder else result

"""A dream: the memory in place of the environment, started from states of real episodes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mindseye.models.actor_critic import ActorCritic
from mindseye.models.agent import Agent, AgentState
from mindseye.models.noise import Noise
from mindseye.rollout.results import Trajectory

_MAX_HISTORY_LENGTH = 128  # Decisions that the memory reads before a dream.
_LATE_WEIGHT = 1.6  # Of the rewards in a dream's second half, if no critic values the state at its end.


class DreamStartStates(NamedTuple):
    """Each array has a row for each dream."""

    hidden: np.ndarray
    cell: np.ndarray
    action: np.ndarray
    elapsed_time: np.ndarray
    latents: np.ndarray
    prediction_residuals: np.ndarray
    """(dreams, decisions, latents): the real z minus the memory's prediction, in the rest of the real episode."""


@torch.inference_mode()
def compute_dream_start_states(
    agent: Agent, start_points: Sequence[tuple[Trajectory, int]], length: int
) -> DreamStartStates:
    """Return the states for dreams of `length` decisions. A start point is a trajectory and an index in it."""
    assert agent.memory
    history_length = min(_MAX_HISTORY_LENGTH, max(start for _, start in start_points))
    offsets = np.arange(-history_length, length + 1)

    def stack_windows(get_window: Callable[[Trajectory, np.ndarray], np.ndarray]) -> Tensor:
        windows = [get_window(trajectory, start + offsets) for trajectory, start in start_points]
        return torch.from_numpy(np.stack(windows, 1)).to(agent.weights)

    latents = stack_windows(lambda trajectory, indices: trajectory.latents.take(indices, 0, mode="clip"))
    actions = stack_windows(lambda trajectory, indices: trajectory.actions.take(indices, 0, mode="clip"))
    valid_mask = stack_windows(lambda trajectory, indices: (indices >= 0) & (indices < len(trajectory.latents)))[
        ..., None
    ]
    hidden, cell, action, _, elapsed_time = agent.create_state(np.arange(len(start_points))).get_tensors()
    for index in range(history_length):
        next_state = agent.memory.step(latents[index], actions[index], hidden, cell)
        hidden, cell = (part * valid_mask[index] for part in next_state)
        action = actions[index] * valid_mask[index]
    if horizon := agent.architecture.time_horizon:
        elapsed_time[:, 0] = elapsed_time.new_tensor([min(start / horizon, 1) for _, start in start_points])
    future_inputs = torch.cat([latents, actions], -1)[history_length:-1]
    future_hidden = agent.memory.lstm(future_inputs, (hidden[None], cell[None]))[0]
    predictions = agent.memory.predict(latents[history_length:-1], future_hidden).mean()
    residuals = (latents[history_length + 1 :] - predictions) * valid_mask[history_length + 1 :]
    parts = hidden, cell, action, elapsed_time, latents[history_length], residuals.transpose(0, 1).contiguous()
    return DreamStartStates(*(part.numpy(force=True) for part in parts))


class DreamEnv:
    """A `LatentEnv` in which an episode's seed is an index into `starts`.

    A mean prediction blurs the scene, and independent noise decodes to no valid scene. So each predicted z gets the
    real episode's residual at that decision, and the dream is the memory's counterfactual for other actions.
    """

    def __init__(self, agent: Agent, starts: DreamStartStates, reward_cap: float = 0.0) -> None:
        assert agent.memory
        self._agent = agent
        self._memory = agent.memory
        self._late_weight = 1.0 if isinstance(agent.controller, ActorCritic) else _LATE_WEIGHT
        self._reward_cap = reward_cap or np.inf
        *self._starts, self._residuals = (torch.tensor(part).to(agent.weights) for part in starts)
        self.max_decisions = starts.prediction_residuals.shape[1]

    def reset(self, seeds: np.ndarray) -> AgentState:
        self._start_indices = torch.from_numpy(seeds).to(self._residuals.device)
        hidden, cell, action, elapsed_time, self._latents = (part[self._start_indices] for part in self._starts)
        self._decision_indices = torch.zeros_like(self._start_indices)
        self._survival_probabilities = torch.ones_like(self._start_indices, dtype=torch.float64)
        return self._agent.create_state(seeds)._replace(
            hidden=hidden, cell=cell, action=action, elapsed_time=elapsed_time
        )

    def observe(self, env_indices: Tensor, active_mask: Tensor, noise: Noise) -> Tensor:
        return self._latents.clone()

    def step(self, env_indices: Tensor, active_mask: Tensor, state: AgentState) -> tuple[Tensor, Tensor]:
        """No dream ends early: a reward is weighted by the probability that the episode has lasted until then."""
        residuals = self._residuals[self._start_indices, self._decision_indices]
        torch.add(self._memory.predict(self._latents, state.hidden).mean(), residuals, out=self._latents)
        reward, ending_logit = self._memory.predict_outcomes(state.hidden)
        weights = torch.where(
            2 * self._decision_indices >= self.max_decisions, self._late_weight, 2 - self._late_weight
        )
        rewards = weights * self._survival_probabilities * reward.clamp(max=self._reward_cap)
        # This is sigmoid(-ending_logit). PyTorch's sigmoid rounds a tensor's last elements differently from the rest.
        self._survival_probabilities *= 0.5 - 0.5 * (0.5 * ending_logit).tanh()
        self._decision_indices += 1
        return rewards, self._decision_indices == self.max_decisions

    def compute_timeout_penalty(self, env_indices: np.ndarray) -> np.ndarray:
        return np.zeros(len(env_indices))

    def get_terminated(self) -> np.ndarray:
        return np.zeros(len(self._start_indices), bool)

    def get_outcomes(self) -> dict[str, np.ndarray]:
        return {}

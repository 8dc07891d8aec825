"""Recording a rollout's decisions in a buffer on the agent's device."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mindseye.models.actor_critic import ActorCritic
from mindseye.models.agent import Agent, AgentState
from mindseye.rollout.results import BPTT_LENGTH, PolicySamples, RolloutResult, Trajectory

_INITIAL_CAPACITY = 1024  # Decisions. No episode on a GPU is longer, so a captured buffer is never reallocated.
_MOMENT_SCALE = 256


class TrajectoryRecorder:
    """Stores each decision's latents, action and reward, and what the agent's optimizer needs.

    That is the controller's inputs and outputs for PPO, and the second moments of the inputs for CMA-ES.
    """

    def __init__(self, agent: Agent, episode_count: int, max_decisions: int) -> None:
        self._column_sizes = [agent.architecture.latents, agent.interface.action_size, 1]
        moment_size = agent.input_size + 1
        state_size = 0
        if isinstance(agent.controller, ActorCritic):
            policy_size = agent.controller.policy_size
            self._column_sizes += [agent.input_size, 1, policy_size, policy_size]
            moment_size = 0
            state_size = 2 * agent.controller.lstm_size
        # A finished episode on a GPU keeps writing to the row after its last decision.
        capacity = min(max_decisions, _INITIAL_CAPACITY) + 1
        self._rows = agent.weights.new_empty(episode_count, capacity, sum(self._column_sizes))
        self._lstm_states = agent.weights.new_empty(episode_count, capacity // BPTT_LENGTH + 1, state_size)
        self._scaled_moments = agent.weights.new_zeros(moment_size, moment_size, dtype=torch.float64)

    def reserve(self, decision_index: int) -> None:
        """Grow the buffer if it has no row for `decision_index`."""
        if decision_index == self._rows.shape[1]:
            self._rows = functional.pad(self._rows, (0, 0, 0, decision_index))
            self._lstm_states = functional.pad(self._lstm_states, (0, 0, 0, decision_index // BPTT_LENGTH + 1))

    def add_decision(
        self, indices: tuple[Tensor, Tensor], latents: Tensor, state: AgentState, rewards: Tensor, active_mask: Tensor
    ) -> None:
        """Store one row for each episode. `indices` are the episodes' and the decisions' indices."""
        assert state.inputs is not None
        columns = [latents, state.action, rewards.float()[:, None]]
        if state.policy_outputs is None:
            self._add_moments(state.inputs, active_mask)
        else:
            columns += [state.inputs, *state.policy_outputs]
            self._lstm_states[indices[0], indices[1] // BPTT_LENGTH] = (
                state.policy_state
            )  # A sequence's last write remains.
        self._rows[indices] = torch.cat(columns, 1)

    def _add_moments(self, inputs: Tensor, active_mask: Tensor) -> None:
        # Sums of integers are exact in float64, so the total does not depend on how episodes are split into shards.
        scaled = functional.pad(inputs, (0, 1), value=1).mul_(_MOMENT_SCALE).round_()
        scaled = scaled.mul_(active_mask[:, None]).double()
        self._scaled_moments.addmm_(scaled.T, scaled)

    def add_to_result(self, result: RolloutResult, terminated: np.ndarray) -> RolloutResult:
        """Return `result` with all that was recorded."""
        episodes = self._rows[:, : result.decision_counts.max()].numpy(force=True)
        boundaries = np.cumsum(self._column_sizes[:-1])
        trajectories, policy_samples = [], []
        for rows, lstm_states, length, terminal in zip(
            episodes, self._lstm_states.numpy(force=True), result.decision_counts, terminated.tolist(), strict=True
        ):
            latents, actions, rewards, *policy_columns = (
                part.copy() for part in np.split(rows[:length], boundaries, 1)
            )
            trajectories.append(Trajectory(latents, actions, rewards[:, 0], terminal))
            if policy_columns:
                policy_samples.append(
                    PolicySamples._make([*policy_columns, lstm_states[: length // BPTT_LENGTH].copy()])
                )
        input_moments = self._scaled_moments.numpy(force=True) / _MOMENT_SCALE**2
        return result._replace(trajectories=trajectories, policy_samples=policy_samples, input_moments=input_moments)

"""What a rollout returns."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

BPTT_LENGTH = 32
"""The decisions in one sequence of a recurrent controller's truncated backpropagation through time."""


class Trajectory(NamedTuple):
    """One episode. Row t holds the latents observed at decision t, the action then taken and its reward."""

    latents: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminal: bool = False
    """True if the environment's rules ended it, and not the time limit or the reward timeout."""

    def get_window(self, start: int, length: int) -> Trajectory:
        """Return up to `length` decisions from index `start`."""
        rows = slice(start, start + length)
        includes_end = start + length >= len(self.latents)
        return Trajectory(self.latents[rows], self.actions[rows], self.rewards[rows], self.terminal and includes_end)


class PolicySamples(NamedTuple):
    """The decisions of an `ActorCritic`. Each array but `lstm_states` is (decisions, ...)."""

    inputs: np.ndarray
    values: np.ndarray
    """(decisions, 1)"""
    distributions: np.ndarray
    """The means of the Gaussians, or the logits."""
    samples: np.ndarray
    """`distributions` plus noise: the actions before clipping, or scores whose maximum is the action."""
    lstm_states: np.ndarray
    """(decisions // BPTT_LENGTH, 2 * lstm_size): the state after each `BPTT_LENGTH` decisions."""


class RolloutResult(NamedTuple):
    """Each array but `input_moments` has one element for each episode."""

    returns: np.ndarray
    positive_returns: np.ndarray
    """The sums of the positive rewards."""
    decision_counts: np.ndarray
    outcomes: dict[str, np.ndarray]
    trajectories: list[Trajectory]
    """Empty unless the rollout recorded them, like `policy_samples`, which only PPO has."""
    policy_samples: list[PolicySamples]
    input_moments: np.ndarray
    """For CMA-ES: the sum over all decisions of x x^T, where x is the controller's input followed by a 1."""

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(
            np.concatenate([part.returns for part in parts]),
            np.concatenate([part.positive_returns for part in parts]),
            np.concatenate([part.decision_counts for part in parts]),
            {name: np.concatenate([part.outcomes[name] for part in parts]) for name in parts[0].outcomes},
            [trajectory for part in parts for trajectory in part.trajectories],
            [samples for part in parts for samples in part.policy_samples],
            np.sum([part.input_moments for part in parts], 0),
        )

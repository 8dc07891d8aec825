"""PPO's value targets and losses (Schulman et al., 2016 and 2017)."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mindseye.envs.kernels import kernel


@kernel
def compute_value_targets(
    rewards: np.ndarray, values: np.ndarray, discount: float, gae_lambda: float, can_stop: bool, targets: np.ndarray
) -> None:
    """Write one episode's lambda-returns to `targets`. Minus `values`, they are the generalized advantage estimates.

    `values` has one more element than `rewards`: the value of the last state, or 0 if that is terminal. If the agent
    `can_stop`, a value is that of acting at least once more, so a next state with a negative value is worth 0.
    """
    target = values[len(rewards)]
    for index in range(len(rewards) - 1, -1, -1):
        next_value = values[index + 1]
        future = 0.0 if can_stop and next_value < 0 else next_value + gae_lambda * (target - next_value)
        target = rewards[index] + discount * future
        targets[index] = target


def compute_log_probabilities(distributions: Tensor, samples: Tensor, action_std: float | None) -> Tensor:
    """Return the log-probability (batch,) of each action, up to a constant. The tensors are as in `PolicySamples`.

    `action_std` is None for discrete actions.
    """
    if action_std is None:
        return distributions.log_softmax(1).gather(1, samples.argmax(1, keepdim=True))[:, 0]
    return (samples - distributions).square().sum(1) * (-0.5 / action_std**2)


class PPOBatch(NamedTuple):
    """Each tensor has a row for each decision."""

    inputs: Tensor
    samples: Tensor
    log_probabilities: Tensor
    """Under the policy that collected the decisions."""
    advantages: Tensor
    value_targets: Tensor


class PPOLosses(NamedTuple):
    """Means over a batch."""

    policy_loss: Tensor
    value_loss: Tensor
    entropy: Tensor
    """0 for Gaussian actions, whose standard deviation is not trained."""
    clip_fraction: Tensor


def compute_ppo_losses(outputs: Tensor, batch: PPOBatch, action_std: float | None, clip_range: float) -> PPOLosses:
    """Compute the losses of `outputs` (batch, 1 + policy_size): the value, then the means or logits."""
    values, distributions = outputs[:, 0], outputs[:, 1:]
    ratios = (compute_log_probabilities(distributions, batch.samples, action_std) - batch.log_probabilities).exp()
    clipped_ratios = ratios.clamp(1 - clip_range, 1 + clip_range)
    policy_loss = -torch.minimum(ratios * batch.advantages, clipped_ratios * batch.advantages).mean()
    entropy = outputs.new_zeros(())
    if action_std is None:
        log_probabilities = distributions.log_softmax(1)
        entropy = -(log_probabilities.exp() * log_probabilities).sum(1).mean()
    value_loss = (values - batch.value_targets).square().mean()
    return PPOLosses(policy_loss, value_loss, entropy, (ratios != clipped_ratios).float().mean())

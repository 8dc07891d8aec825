"""The memory: an LSTM on z and an action, whose head predicts z `delta` decisions ahead (eq. 3.8, 3.11)."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mindseye.config.settings import Architecture
from mindseye.models.noise import Noise

_TERMINATION_LOGIT_BIAS = -5.0
_MIN_SIGMA = 0.01  # Keeps the likelihood finite when a latent is constant.


class PointPrediction(NamedTuple):
    """A deterministic prediction (..., latents), with the same methods as `Mixture`."""

    value: Tensor

    def mean(self) -> Tensor:
        return self.value

    def compute_loss(self, target: Tensor) -> Tensor:
        """Return the squared error of each latent."""
        return (self.value - target) ** 2

    def sample(self, temperature: float, noise: Noise) -> Tensor:
        return self.value


class Mixture(NamedTuple):
    """A Gaussian mixture for each latent (eq. 3.14). Each field is (..., components, latents)."""

    logits: Tensor
    means: Tensor
    sigmas: Tensor

    def mean(self) -> Tensor:
        return (self.logits.softmax(-2) * self.means).sum(-2)

    def compute_loss(self, target: Tensor) -> Tensor:
        """Return the negative log-likelihood of each latent of `target` (..., latents)."""
        log_density = -0.5 * ((target.unsqueeze(-2) - self.means) / self.sigmas) ** 2 - self.sigmas.log()
        return 0.5 * math.log(2 * math.pi) - (self.logits.log_softmax(-2) + log_density).logsumexp(-2)

    def sample(self, temperature: float, noise: Noise) -> Tensor:
        """Return (episodes, latents). `temperature` divides the logits and multiplies the variances."""
        shape = self.logits.shape[-2:]
        gumbel_noise = noise.gumbel(*shape).to(self.means)
        component_indices = (self.logits / temperature + gumbel_noise).argmax(-2, keepdim=True)
        samples = self.means + self.sigmas * math.sqrt(temperature) * noise.normal(*shape).to(self.means)
        return samples.gather(-2, component_indices).squeeze(-2)


class Memory(nn.Module):
    """The recurrent dynamics model. It predicts a `Mixture` with a VAE (Ha's MDN-RNN), or else a `PointPrediction`."""

    def __init__(self, architecture: Architecture, action_size: int) -> None:
        super().__init__()
        hidden_size = architecture.memory_hidden
        self._component_count = architecture.mixtures if architecture.vision == "vae" else 0
        self.lstm = nn.LSTM(architecture.latents + action_size, architecture.memory_size)
        self.reads_current_action = architecture.memory_action == "current"
        self._predicts_change = architecture.predict_change
        layer_sizes = [architecture.memory_size] + [hidden_size] * (architecture.memory_layers - 1)
        self.head = nn.Sequential()
        for input_size, output_size in pairwise(layer_sizes):
            self.head.extend([nn.Linear(input_size, output_size), nn.ReLU()])
        self.head.append(nn.Linear(layer_sizes[-1], architecture.latents * (3 * self._component_count or 1)))
        self.reward = nn.Linear(architecture.memory_size, 1)
        self.outcome: nn.Module | None = None
        if architecture.dream:
            self.outcome = nn.Sequential(
                nn.Linear(architecture.memory_size, hidden_size), nn.ReLU(), nn.Linear(hidden_size, 2)
            )

    @torch.no_grad()
    def apply_chrono_init(self, max_time_constant: int) -> None:
        """Initialize half of the LSTM's units with time constants of up to `max_time_constant` decisions.

        This is Tallec and Ollivier's chrono initialization. Gradient descent alone learns such gate biases too slowly.
        """
        unit_count = self.lstm.hidden_size // 2
        input_gate_bias, forget_gate_bias, _, _ = self.lstm.all_weights[0][2].chunk(4)
        forget_gate_bias[:unit_count] = torch.linspace(1, max_time_constant, unit_count).log()
        input_gate_bias[:unit_count] = -forget_gate_bias[:unit_count]

    def compute_hidden_states(self, latents: Tensor, actions: Tensor) -> Tensor:
        """Return the hidden states (time, batch, memory_size) of sequences that start from the zero state.

        `latents` is (time, batch, latents), and `actions` (time, batch, action_size) are those taken on them.
        """
        if not self.reads_current_action:
            actions = torch.cat([torch.zeros_like(actions[:1]), actions[:-1]])
        return self.lstm(torch.cat([latents, actions], -1))[0]

    def forward(self, latents: Tensor, actions: Tensor) -> PointPrediction | Mixture:
        """Return the prediction at every decision, for the arguments of `compute_hidden_states`."""
        return self.predict(latents, self.compute_hidden_states(latents, actions))

    def step(self, latents: Tensor, actions: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        """Return the hidden and cell states (batch, memory_size) after one decision."""
        inputs = torch.cat([latents, actions], -1)
        return torch.lstm_cell(inputs, (hidden, cell), *self.lstm.all_weights[0])

    def predict_outcomes(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the reward and the termination logit of the last input action. Requires `architecture.dream`."""
        assert self.outcome
        reward, termination_logit = self.outcome(hidden).unbind(-1)
        return reward, termination_logit + _TERMINATION_LOGIT_BIAS

    def predict(self, latents: Tensor, hidden: Tensor) -> PointPrediction | Mixture:
        """Predict z `delta` decisions ahead, from the current `latents` and `hidden` (..., memory_size)."""
        outputs = self.head(hidden)
        # With a residual prediction, the LSTM can represent motion and need not store a copy of z.
        base_latents = latents if self._predicts_change else torch.zeros_like(latents)
        if not self._component_count:
            return PointPrediction(base_latents + outputs)
        logits, residuals, raw_sigmas = outputs.unflatten(-1, (3, self._component_count, -1)).unbind(-3)
        return Mixture(logits, base_latents.unsqueeze(-2) + residuals, functional.softplus(raw_sigmas) + _MIN_SIGMA)

"""The PPO controller: one network whose outputs are the critic's value and the policy's means or logits."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mindseye.config.settings import Architecture
from mindseye.envs.agent_interface import AgentInterface
from mindseye.models.noise import Noise

# In training, the probability of stopping at a decision with a negative value. If it were 1, the critic would get no
# data with which to correct a value that is too low.
_TRAINING_STOP_PROBABILITY = 0.05
_STOP_QUANTILE = NormalDist().inv_cdf(1 - _TRAINING_STOP_PROBABILITY)

Block = Callable[[Tensor], Tensor]


class DenseLayer(NamedTuple):
    weight: Tensor
    bias: Tensor
    relu: bool


def _apply_layers(layers: Sequence[DenseLayer], values: Tensor) -> Tensor:
    for weight, bias, relu in layers:
        values = functional.linear(values, weight, bias)
        values = values.relu_() if relu else values
    return values


class ActorCritic:
    """A ReLU MLP. With `policy_lstm_size`, an LSTM reads its first layer, and the second layer reads both.

    It holds only the shape. All episodes of a batch share one flat vector of weights: each dense layer's matrix
    (outputs, inputs) and bias, then those of the LSTM's gates, then the scale of the exploration noise, which is 0 in a
    saved agent. If the interface has a `rest_action`, the policy has no output for it: that action is 1 until the value
    falls below 0, and -1 from then on.
    """

    def __init__(self, input_size: int, architecture: Architecture, interface: AgentInterface) -> None:
        self.is_discrete = interface.first_choice is not None
        self.stop_index = interface.rest_action
        self.policy_size = interface.action_size - (self.stop_index is not None)
        self.lstm_size = architecture.policy_lstm_size
        width = architecture.policy_hidden
        later_sizes = [width + self.lstm_size, *[width] * (architecture.policy_layers - 1), 1 + self.policy_size]
        self.layers = [(input_size, width), *pairwise(later_sizes)]
        """The input and output sizes of the dense layers."""
        self._shapes = self.layers + [(width + self.lstm_size, 4 * self.lstm_size)] * bool(self.lstm_size)
        self.size = sum((layer_inputs + 1) * layer_outputs for layer_inputs, layer_outputs in self._shapes) + 1

    def build_blocks(self, weights: Tensor) -> tuple[Block, Block, Block]:
        """Return the first layer, the later layers and the LSTM's gates, from the first row of `weights`."""
        parts = weights[0, :-1].split(
            [size for inputs, outputs in self._shapes for size in (inputs * outputs, outputs)]
        )
        layers = [
            DenseLayer(matrix.view(len(bias), -1), bias, index < len(self.layers) - 1)
            for index, (matrix, bias) in enumerate(zip(parts[::2], parts[1::2], strict=True))
        ]
        first, later, gates = layers[:1], layers[1 : len(self.layers)], layers[len(self.layers) :]
        return self.build_block(first), self.build_block(later), self.build_block(gates)

    def build_block(self, layers: Sequence[DenseLayer]) -> Block:
        """Return a function that applies `layers` in order."""
        return partial(_apply_layers, layers)

    def step_lstm(self, gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next hidden and cell states, from `gates` (batch, 4 * lstm_size) before their activations."""
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        return output_gate.sigmoid() * cell.tanh(), cell

    def compute_outputs(self, weights: Tensor, inputs: Tensor, lstm_state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the value, then the means or logits, as (batch, 1 + policy_size), and the next `lstm_state`.

        `lstm_state` is (batch, 2 * lstm_size): the hidden state, then the cell state.
        """
        apply_first_layer, apply_later_layers, compute_gates = self.build_blocks(weights)
        features = apply_first_layer(inputs)
        if self.lstm_size:
            hidden, cell = lstm_state.chunk(2, 1)
            hidden, cell = self.step_lstm(compute_gates(torch.cat([features, hidden], 1)), cell)
            features = torch.cat([features, hidden], 1)
            lstm_state = torch.cat([hidden, cell], 1)
        return apply_later_layers(features), lstm_state

    def sample_actions(
        self, weights: Tensor, outputs: Tensor, previous_actions: Tensor, noise: Noise
    ) -> tuple[Tensor, Tensor]:
        """Return the actions (batch, action_size) in [-1, 1], and the means or logits plus their exploration noise."""
        noise_scale = weights[0, -1]
        if self.is_discrete:
            samples = outputs[:, 1:] + noise_scale * noise.gumbel(self.policy_size)
            actions = torch.full_like(samples, -1).scatter(1, samples.argmax(1, keepdim=True), 1.0)
            return actions, samples
        normal = noise.normal(1 + self.policy_size)
        samples = torch.addcmul(outputs[:, 1:], noise_scale, normal[:, 1:])
        actions = samples.clamp(-1, 1)
        if (index := self.stop_index) is not None:
            may_stop = noise_scale * (normal[:, :1] - _STOP_QUANTILE) >= 0
            is_stopped = (may_stop & (outputs[:, :1] < 0)) | (previous_actions[:, index : index + 1] < 0)
            actions = torch.cat([actions[:, :index], torch.where(is_stopped, -1.0, 1.0), actions[:, index:]], 1)
        return actions, samples

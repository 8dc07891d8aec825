"""An agent for rollouts on a CPU, with its small networks replaced by compiled kernels."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mindseye.envs.kernels import kernel
from mindseye.models.actor_critic import ActorCritic, Block, DenseLayer
from mindseye.models.agent import Agent
from mindseye.models.compiled_network import CompiledNetwork, Layer
from mindseye.models.controller import Controller
from mindseye.models.encoder import Encoder, PlainEncoder, create_identity_pose, fold_pixel_normalization
from mindseye.models.memory import Memory

_f32 = np.float32
_TANH_LIMIT = _f32(9)  # Beyond this, tanh rounds to 1 in float32.


def is_batch_invariant(agent: Agent) -> bool:
    """Return True if `compile_agent(agent)` computes the same bits for an episode in a batch of any size."""
    return type(agent.encoder) is PlainEncoder and not (agent.architecture.bfloat16 or agent.vision_model)


@torch.no_grad()
def compile_agent(agent: Agent) -> Agent:
    """Return a copy of `agent` on the CPU, for inference by one thread on frames of `encoder_size` pixels a side."""
    agent = copy.deepcopy(agent).cpu()
    if is_batch_invariant(agent):
        assert isinstance(agent.encoder, PlainEncoder)
        agent.encoder = _CompiledEncoder(agent.encoder, agent.architecture.encoder_size)
    if isinstance(agent.controller, ActorCritic):
        agent.controller = _CompiledActorCritic(agent.controller)
    else:
        agent.controller = _CompiledController(agent.controller)
    if agent.memory:
        agent.memory.step = _CompiledLSTMCell(agent.memory)  # type: ignore[method-assign]
        for name, module in list(agent.memory.named_modules()):
            if isinstance(module, nn.Linear):
                agent.memory.set_submodule(name, _CompiledLinear(module))
    return agent


def _convert_layer(weight: Tensor, bias: Tensor | None, relu: bool = False, stride: int = 1, padding: int = 0) -> Layer:
    assert bias is not None
    weight = weight.permute(0, 2, 3, 1) if weight.ndim == 4 else weight
    return Layer(weight.numpy(force=True), bias.numpy(force=True), relu, stride, padding)


def _compile_linear(weight: Tensor, bias: Tensor | None) -> CompiledNetwork:
    return CompiledNetwork((1, 1, weight.shape[1]), [_convert_layer(weight, bias)])


class _CompiledLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._network = _compile_linear(linear.weight, linear.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.from_numpy(self._network(inputs.numpy()))


class _CompiledEncoder(Encoder):
    """`PlainEncoder` for a view in its own coordinate frame."""

    def __init__(self, encoder: PlainEncoder, frame_size: int) -> None:
        super().__init__(encoder.latents)
        self.batch_size = encoder.batch_size
        first, *others = (module for module in encoder.convolutions if isinstance(module, nn.Conv2d))
        layers = [_convert_layer(*fold_pixel_normalization(first, encoder.standardizer), True, first.stride[0])]
        layers += [
            _convert_layer(each.weight, each.bias, True, each.stride[0], int(each.padding[0])) for each in others
        ]
        if encoder.dense and encoder.second:
            pose_bias = encoder.pose(create_identity_pose(encoder.whitening)) if encoder.pose else 0
            layers.append(_convert_layer(encoder.dense.weight, encoder.dense.bias + pose_bias, True))
            layers.append(_convert_layer(encoder.second.weight, encoder.second.bias, True))
        layers.append(_convert_layer(encoder.output.weight, encoder.output.bias))
        mean_frame = encoder.standardizer.compute_mean_frame(frame_size).numpy() if encoder.standardizer else None
        self._network = CompiledNetwork((frame_size, frame_size, 3), layers, mean_frame)
        self._whitening = _compile_linear(encoder.whitening.T, -encoder.whitening_mean @ encoder.whitening)

    def forward(self, frames: Tensor) -> Tensor:
        return torch.from_numpy(self._network(frames.numpy()))

    __call__ = forward  # It has no hooks to run.

    def whiten(self, raw: Tensor) -> Tensor:
        return torch.from_numpy(self._whitening(raw.numpy()))


class _CompiledLSTMCell:
    """`Memory.step`."""

    def __init__(self, memory: Memory) -> None:
        input_weight, hidden_weight, input_bias, hidden_bias = memory.lstm.all_weights[0]
        self._gates = _compile_linear(torch.cat([input_weight, hidden_weight], 1), input_bias + hidden_bias)

    def __call__(self, latents: Tensor, actions: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        return _step_lstm(self._gates(torch.cat([latents, actions, hidden], 1).numpy()), cell)


class _CompiledController(Controller):
    def __init__(self, controller: Controller) -> None:
        self.layers, self.size = controller.layers, controller.size

    def __call__(self, weights: Tensor, values: Tensor) -> Tensor:
        flat_weights = np.ascontiguousarray(weights.numpy())
        inputs = values.numpy()
        offset = 0
        for input_size, output_size in self.layers:
            outputs = np.empty((len(inputs), output_size), np.float32)
            _apply_controller_layer(flat_weights, offset, inputs, outputs)
            inputs = outputs
            offset += (input_size + 1) * output_size
        return torch.from_numpy(inputs)


class _CompiledActorCritic(ActorCritic):
    """Compiles the weights at the first decision of each rollout, which must not change them."""

    def __init__(self, controller: ActorCritic) -> None:
        vars(self).update(vars(controller))
        self._weights: Tensor | None = None

    def build_blocks(self, weights: Tensor) -> tuple[Block, Block, Block]:
        if weights is not self._weights:
            self._blocks = super().build_blocks(weights)
            self._weights = weights
        return self._blocks

    def build_block(self, layers: Sequence[DenseLayer]) -> Block:
        if not layers:
            return super().build_block(layers)
        network = CompiledNetwork((1, 1, layers[0].weight.shape[1]), [_convert_layer(*layer) for layer in layers])
        return lambda values: torch.from_numpy(network(values.numpy()))

    def step_lstm(self, gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        return _step_lstm(gates.numpy(), cell.contiguous())


def _step_lstm(gates: np.ndarray, cell: Tensor) -> tuple[Tensor, Tensor]:
    next_state = np.empty((2, *cell.shape), np.float32)
    _apply_lstm_gates(gates, cell.numpy(), next_state)
    return torch.from_numpy(next_state[0]), torch.from_numpy(next_state[1])


def _compute_tanh_coefficients(depth: int) -> tuple[tuple[np.float32, ...], ...]:
    """Return P and Q, highest power first, where x P(x^2) / Q(x^2) is Lambert's continued fraction for tanh(x)."""
    square = np.polynomial.Polynomial([0.0, 1.0])
    numerator, denominator = 0 * square, square**0
    for level in range(depth, -1, -1):
        numerator, denominator = denominator, (2 * level + 1) * denominator + square * numerator
    return tuple(tuple(map(_f32, each.trim().coef[::-1] / denominator.coef[0])) for each in (numerator, denominator))


_TANH_NUMERATOR, _TANH_DENOMINATOR = _compute_tanh_coefficients(13)


@kernel
def _compute_tanh(value: np.float32) -> np.float32:
    """Within 1e-6 of tanh. Unlike the C library's function, it vectorizes."""
    value = min(max(value, -_TANH_LIMIT), _TANH_LIMIT)
    square = value * value
    numerator = denominator = _f32(0)
    for index in range(len(_TANH_NUMERATOR)):
        numerator = numerator * square + _TANH_NUMERATOR[index]
    for index in range(len(_TANH_DENOMINATOR)):
        denominator = denominator * square + _TANH_DENOMINATOR[index]
    return value * numerator / denominator


@kernel
def _apply_lstm_gates(gates: np.ndarray, cell: np.ndarray, next_state: np.ndarray) -> None:
    """Write the next hidden and cell states to `next_state` (2, rows, units). `gates` is overwritten."""
    row_count, unit_count = cell.shape
    half = _f32(0.5)
    for row in range(row_count):
        for unit in range(unit_count):
            gates[row, 2 * unit_count + unit] *= _f32(2)  # tanh(x) is 2 sigmoid(2 x) - 1
    values = gates.reshape(-1)
    for index in range(len(values)):
        values[index] = half + half * _compute_tanh(half * values[index])
    next_hidden, next_cell = next_state[0], next_state[1]
    for row in range(row_count):
        input_gate, forget_gate, candidate = gates[row], gates[row, unit_count:], gates[row, 2 * unit_count :]
        for unit in range(unit_count):
            update = input_gate[unit] * (_f32(2) * candidate[unit] - _f32(1))
            next_cell[row, unit] = forget_gate[unit] * cell[row, unit] + update
    hidden_values, cell_values = next_hidden.reshape(-1), next_cell.reshape(-1)
    for index in range(len(hidden_values)):
        hidden_values[index] = _compute_tanh(cell_values[index])
    for row in range(row_count):
        output_gate = gates[row, 3 * unit_count :]
        for unit in range(unit_count):
            next_hidden[row, unit] *= output_gate[unit]


@kernel
def _apply_controller_layer(weights: np.ndarray, offset: int, inputs: np.ndarray, outputs: np.ndarray) -> None:
    """Apply the layer at `offset` in each row of `weights` to the same row of `inputs`, or one row to all."""
    input_size, output_size = inputs.shape[1], outputs.shape[1]
    for row in range(len(inputs)):
        row_weights = weights[min(row, len(weights) - 1)]
        for unit in range(output_size):
            unit_weights = row_weights[offset + unit * input_size :]
            total = row_weights[offset + output_size * input_size + unit]
            for index in range(input_size):
                total += unit_weights[index] * inputs[row, index]
            outputs[row, unit] = min(max(_compute_tanh(total), _f32(-1)), _f32(1))

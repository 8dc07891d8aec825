"""The trainable form of an `ActorCritic`, with whitened inputs and a normalized value."""

import numpy as np
import torch
from torch import Tensor, nn

from mindseye.models.actor_critic import ActorCritic
from mindseye.models.precision import autocast_if_supported

_OUTPUT_GAIN = 0.1
_INITIAL_VALUE = 0.25  # Above 0, so that an agent that can stop starts by acting.
_VARIANCE_FLOOR = 0.003  # Limits the gain on an input that is nearly constant.
_MAX_FORGET_BIAS = 3.5
_MIN_VALUE_SCALE = 1e-3


class PPONetwork(nn.Module):
    """Its inputs are those of `whiten_inputs`, and its value is divided by `value_scale`."""

    input_mean: Tensor
    input_whitening: Tensor
    value_scale: Tensor

    def __init__(self, controller: ActorCritic, action_prior: tuple[float, ...]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in controller.layers)
        input_size, width = controller.layers[0]
        self.lstm = nn.LSTM(width, controller.lstm_size) if controller.lstm_size else None
        if self.lstm:  # Chrono initialization: the units' time constants range from 1 to about 30 decisions.
            input_bias, forget_bias, _, _ = self.lstm.all_weights[0][2].data.chunk(4)
            forget_bias.copy_(torch.linspace(0, _MAX_FORGET_BIAS, controller.lstm_size))
            input_bias.copy_(-forget_bias)
        self.register_buffer("input_mean", torch.zeros(input_size))
        self.register_buffer("input_whitening", torch.eye(input_size))
        self.register_buffer("value_scale", torch.ones(()))
        means = [mean for index, mean in enumerate(action_prior) if index != controller.stop_index]
        output_weight, output_bias = self._get_layer(-1)
        output_weight.mul_(_OUTPUT_GAIN)
        output_bias.copy_(torch.tensor([_INITIAL_VALUE, *means]))

    def _get_layer(self, index: int) -> tuple[Tensor, Tensor]:
        weight, bias = self.layers[index].parameters()
        return weight.data, bias.data

    def forward(self, inputs: Tensor, lstm_states: Tensor, use_bfloat16: bool = True) -> Tensor:
        """Map `inputs` (time, sequences, inputs) and initial `lstm_states` to (time, sequences, 1 + policy_size)."""
        first_layer, *hidden_layers, output_layer = self.layers
        with autocast_if_supported(inputs.device, use_bfloat16):
            features = first_layer(inputs).relu_()
            if self.lstm:
                initial_state = tuple(part.contiguous() for part in lstm_states[None].chunk(2, 2))
                features = torch.cat([features, self.lstm(features, initial_state)[0]], 2)
            for layer in hidden_layers:
                features = layer(features).relu_()
        return output_layer(features.float())

    def whiten_inputs(self, inputs: Tensor) -> Tensor:
        return (inputs - self.input_mean) @ self.input_whitening

    def _fold_whitening(self) -> tuple[Tensor, Tensor]:
        """Return the first layer's weight and bias for inputs that are not whitened."""
        weight, bias = self._get_layer(0)
        weight = weight @ self.input_whitening.T
        return weight, bias - weight @ self.input_mean

    def fit_normalization(self, inputs: Tensor, value_scale: float, preserve_outputs: bool) -> None:
        """Fit the whitening to `inputs` (decisions, inputs), and set `value_scale`.

        With `preserve_outputs`, the first and last layers change so that `export_weights` gives the same function,
        as in PopArt (van Hasselt et al., 2016).
        """
        raw_weight, raw_bias = self._fold_whitening()
        variances, axes = torch.linalg.eigh(torch.atleast_2d(inputs.double().T.cov(correction=0)))
        deviations = (variances + _VARIANCE_FLOOR).sqrt()
        value_scale = max(value_scale, _MIN_VALUE_SCALE)
        self.input_mean.copy_(inputs.mean(0))
        self.input_whitening.copy_(axes / deviations @ axes.T)
        if preserve_outputs:
            weight, bias = self._get_layer(0)
            weight.copy_(raw_weight.double() @ (axes * deviations @ axes.T))
            bias.copy_(raw_bias + raw_weight @ self.input_mean)
            for parameter in self._get_layer(-1):
                parameter[0] *= self.value_scale / value_scale
        self.value_scale.fill_(value_scale)

    def export_weights(self, noise_scale: float) -> np.ndarray:
        """Return the `ActorCritic`'s flat weights, with the normalization folded in."""
        middle_layers = [self._get_layer(index) for index in range(1, len(self.layers) - 1)]
        output_layer = [parameter.clone() for parameter in self._get_layer(-1)]
        for parameter in output_layer:
            parameter[0] *= self.value_scale
        layers = [self._fold_whitening(), *middle_layers, output_layer]
        if self.lstm:
            input_weight, hidden_weight, input_bias, hidden_bias = (each.data for each in self.lstm.all_weights[0])
            layers.append((torch.cat([input_weight, hidden_weight], 1), input_bias + hidden_bias))
        return torch.cat([*(part.flatten() for layer in layers for part in layer), torch.tensor([noise_scale])]).numpy()

"""The CMA-ES controller: one or two tanh layers (eq. 3.15, 3.16), with different weights for each episode."""

from itertools import pairwise

import numpy as np
from torch import Tensor


class Controller:
    """Holds only the shape. Weights are flat vectors: each layer's matrix (outputs, inputs), then its bias."""

    def __init__(self, input_size: int, hidden_size: int, action_size: int) -> None:
        sizes = [input_size, hidden_size, action_size] if hidden_size else [input_size, action_size]
        self.layers = list(pairwise(sizes))
        self.size = sum((layer_inputs + 1) * layer_outputs for layer_inputs, layer_outputs in self.layers)

    def get_first_layer_indices(self) -> np.ndarray:
        """Return (units, inputs + 1): the flat index of each first-layer unit's weights, then of its bias."""
        input_size, unit_count = self.layers[0]
        weight_indices = np.arange(unit_count * input_size).reshape(unit_count, input_size)
        return np.column_stack([weight_indices, weight_indices.size + np.arange(unit_count)])

    def __call__(self, weights: Tensor, values: Tensor) -> Tensor:
        """Map `weights` (batch or 1, size) and `values` (batch, inputs) to actions (batch, actions) in [-1, 1]."""
        for input_size, output_size in self.layers:
            matrix, bias, weights = weights.tensor_split((input_size * output_size, (input_size + 1) * output_size), 1)
            values = (matrix.view(-1, output_size, input_size) * values.unsqueeze(1)).sum(2).add_(bias).tanh_()
        return values

"""Muon (Jordan et al., 2024): momentum, orthogonalized so that its singular values are near 1.

On large batches it needs several times fewer steps than Adam, and large batches parallelize well across cores.
`torch.optim.Muon` does not accept convolution kernels, and computes in bfloat16, which many CPUs emulate slowly.
"""

import math

import torch
from torch import Tensor

MOMENTUM = 0.85
NEWTON_SCHULZ_STEPS = 4
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315  # The coefficients of one Newton-Schulz step.
_ADAM_RMS = 0.2  # Of a typical Adam update. Matching it lets both optimizers share one learning rate.
_MIN_DIMENSION = 8


def is_muon_parameter(parameter: Tensor) -> bool:
    """Return True for a matrix or a convolution kernel with at least `_MIN_DIMENSION` rows and columns."""
    return parameter.ndim > 1 and min(len(parameter), parameter[0].numel()) >= _MIN_DIMENSION


def _orthogonalize(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=_LINEAR)
    return matrix


@torch.no_grad()
def apply_muon_update(parameter: Tensor, momentum: Tensor, learning_rate: float, decay: float = MOMENTUM) -> None:
    """Update `momentum` and `parameter` in place from `parameter.grad`, with Nesterov momentum."""
    assert parameter.grad is not None
    momentum.lerp_(parameter.grad, 1 - decay)
    direction = _orthogonalize(parameter.grad.lerp(momentum, decay).flatten(1))
    scale = _ADAM_RMS * math.sqrt(max(direction.shape))
    parameter.sub_(direction.reshape(parameter.shape), alpha=learning_rate * scale)

"""The coordinates that CMA-ES searches in."""

from typing import NamedTuple

import numpy as np

from mindseye.models.controller import Controller


class SearchSpace(NamedTuple):
    """An affine map from search steps to controller weights. Checkpoints store the fields by position."""

    origin: np.ndarray
    """The controller weights of the zero step."""
    basis: np.ndarray
    """(inputs + 1, inputs + 1): transforms the step of each first-layer unit's weights and bias."""

    def to_weights(self, controller: Controller, steps: np.ndarray) -> np.ndarray:
        """Map `steps` (candidates, controller.size) to controller weights of the same shape."""
        steps = steps.copy()
        first_layer_indices = controller.get_first_layer_indices()
        steps[:, first_layer_indices] = steps[:, first_layer_indices] @ self.basis
        return self.origin + steps


def compute_whitening_basis(moments: np.ndarray, floor: float) -> np.ndarray:
    """Return a basis in which a step in any direction changes the actions about equally.

    `moments` is `RolloutResult.input_moments`, and `floor` is added to its normalized eigenvalues.

    The controller's inputs are correlated and differ a hundredfold in scale, so isotropic steps are too large in
    a few directions and too small in most. CMA-ES would need thousands of generations to learn that. The basis is
    scaled so that a random step changes the actions as much as before.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(moments / moments[-1, -1])
    scales = 1 / np.sqrt(eigenvalues + floor)
    scales *= np.sqrt(eigenvalues.sum() / (eigenvalues * scales**2).sum())
    return (eigenvectors * scales @ eigenvectors.T).astype(np.float32)

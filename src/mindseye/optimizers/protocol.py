"""The protocol between the search stage and a controller optimizer."""

from typing import NamedTuple, Protocol

import numpy as np

from mindseye.rollout.results import RolloutResult
from mindseye.storage.files import Tree


class Trials(NamedTuple):
    """The episodes that an optimizer requests: each controller runs once on each seed."""

    controllers: np.ndarray
    """float32 (controllers, controller.size)"""
    seeds: np.ndarray


class ControllerOptimizer(Protocol):
    """Proposes controllers and updates them from their episodes. `generation` counts from 0.

    The search stage runs the episodes, trains the memory, validates and saves checkpoints. Each `RolloutResult` is
    ordered by controller, then by seed.
    """

    needs_trajectories: bool
    """True if `tell` reads the recorded decisions, and not only the returns."""

    def sample_initial_trials(self) -> Trials:
        """Return the episodes that precede generation 0. They are also the memory's first training data."""

    def initialize(self, trials: Trials, result: RolloutResult | None) -> None:
        """Start from `sample_initial_trials`. `result` is None in a dream, where real returns must rank nothing."""

    def ask(self, generation: int, input_moments: np.ndarray) -> Trials:
        """Return the episodes of `generation`. `input_moments` is a decayed sum of `RolloutResult.input_moments`."""

    def tell(self, generation: int, result: RolloutResult) -> dict[str, float]:
        """Update from the episodes of the last `ask`, and return the optimizer's own metrics."""

    def get_controller(self) -> np.ndarray:
        """Return the weights (controller.size,) to validate."""

    def get_latest_controllers(self) -> np.ndarray:
        """Return recent controllers that explore, to collect frames for the vision model."""

    def count_episodes(self, generation_count: int) -> int:
        """Return the number of episodes that `ask` requests in the first `generation_count` generations."""

    def get_state(self) -> Tree:
        """Return all that the next `ask` depends on, for the search checkpoint."""

    def load_state(self, state: Tree) -> None:
        """Restore the result of `get_state`, in place of `initialize`."""

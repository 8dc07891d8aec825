"""The protocols of batched environments, and helpers for their implementations."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from mindseye.errors import MindseyeError


class StepResult(NamedTuple):
    """The result of `BatchedEnv.step`. Each array has shape (len(env_indices),)."""

    rewards: np.ndarray
    done: np.ndarray
    """True if the episode is terminated or truncated."""


class Views(NamedTuple):
    """Rendered views of scenes, with their camera poses."""

    frames: np.ndarray
    """uint8 (scenes, views, size, size, 3)"""
    poses: np.ndarray
    """(scenes, views, 3): x and y, scaled so that views of a scene are about 1 apart, and heading in radians."""


class Scenes(NamedTuple):
    """The renderer's inputs for `Views`, in a form that both the CPU and the CUDA renderer accept."""

    cameras: np.ndarray
    """A record for each view, ordered by scene."""
    geometry: tuple[np.ndarray, ...]
    """Arrays with a row for each track or maze."""
    geometry_indices: np.ndarray
    """The row of `geometry` for each camera."""
    poses: np.ndarray
    """As in `Views`."""


class BatchedEnv(Protocol):
    """A batch of episodes. `env_indices` are indices into the seeds of the last reset."""

    steps_per_second: float
    max_steps: int
    batch_size: int
    """The preferred number of episodes in a batch."""

    def reset(self, seeds: np.ndarray) -> None:
        """Start one episode for each of `seeds`, replacing the current batch."""

    def step(self, env_indices: np.ndarray, actions: np.ndarray, repeat: int) -> StepResult:
        """Apply each row of `actions`, in the environment's units, for `repeat` steps, and sum the rewards."""

    def render_frames(self, env_indices: np.ndarray, size: int) -> np.ndarray:
        """Return the agent's input frames, as uint8 (len(env_indices), size, size, 3)."""

    def render_preview(self, env_index: int) -> np.ndarray:
        """Return a high-resolution uint8 (height, width, 3) image for videos and reports."""

    def get_poses(self, env_indices: np.ndarray) -> np.ndarray:
        """Return (len(env_indices), 3): x, y and heading, or NaN if unknown. Only vision training reads poses."""

    def compute_timeout_penalty(self, env_indices: np.ndarray) -> np.ndarray:
        """Return the reward that each of `env_indices` would accumulate until `max_steps` with no progress."""

    def get_terminated(self) -> np.ndarray:
        """Return, for each episode, whether it has reached a terminal state. A time limit is not one."""

    def get_outcomes(self) -> dict[str, np.ndarray]:
        """Return the metrics to report beside the returns, by name, with one element for each episode."""


@runtime_checkable
class ViewSampler(Protocol):
    """An environment that can render any camera pose. Implementations must be thread-safe."""

    def sample_views(
        self,
        rng: np.random.Generator,
        scene_count: int,
        view_count: int,
        size: int,
        view_offsets: np.ndarray | None = None,
    ) -> Views:
        """Sample `scene_count` locations, and render `view_count` overlapping views of each.

        `view_offsets` (view_count, 3) replaces the random camera offsets. Its columns are the rightward, forward and
        counterclockwise offsets from the scene's center, in standard deviations of the random offsets.
        """


class Simulator(BatchedEnv, Protocol):
    """A batched environment whose episodes can be reset individually."""

    def allocate(self, env_count: int) -> None:
        """Allocate zeroed state for `env_count` episodes."""

    def restart(self, env_indices: np.ndarray, rngs: Sequence[np.random.Generator]) -> None:
        """Start a new episode in each of `env_indices`, sampled with the corresponding element of `rngs`."""

    def render_into(self, env_indices: np.ndarray, frames: np.ndarray) -> None:
        """Render observations into `frames`, contiguous uint8 (len(env_indices), height, width, 3). Thread-safe."""


def restart_distinct_seeds(env: Simulator, seeds: np.ndarray) -> np.ndarray:
    """Restart only the first episode with each seed. Return, for every episode, the index to copy its state from."""
    distinct_seeds, first_indices, inverse = np.unique(seeds, return_index=True, return_inverse=True)
    env.restart(first_indices, [np.random.default_rng(seed) for seed in distinct_seeds])
    return first_indices[inverse]


def rotate_offsets(view_offsets: np.ndarray, right_angles: np.ndarray) -> np.ndarray:
    """Convert `view_offsets` (views, 3) to world coordinates, as (scenes, views, 3).

    `right_angles` (scenes, 1) is the angle in radians from +x to each scene's right axis.
    """
    positions = (view_offsets[:, 0] + 1j * view_offsets[:, 1]) * np.exp(1j * right_angles)
    return np.stack([positions.real, positions.imag, np.broadcast_to(view_offsets[:, 2], positions.shape)], -1)


def validate_env_indices(env_indices: np.ndarray, env_count: int) -> np.ndarray:
    """Return `env_indices` as int64, or raise `MindseyeError` if one is out of range. Kernels do not check bounds."""
    env_indices = np.ascontiguousarray(env_indices, np.int64)
    # In the unsigned view a negative index exceeds `env_count`, so one comparison checks both bounds.
    if env_indices.ndim != 1 or np.count_nonzero(env_indices.view(np.uint64) >= env_count):
        raise MindseyeError(
            f"env_indices is {env_indices.tolist()!r:.60}; expected a list of indices in range({env_count}), "
            "the batch size of the last reset"
        )
    return env_indices


def validate_actions(actions: np.ndarray, env_count: int, action_size: int) -> np.ndarray:
    """Return `actions` as float64 (env_count, action_size). Raises `MindseyeError` for another shape, NaN or inf."""
    actions = np.ascontiguousarray(actions, np.float64)
    if actions.shape != (env_count, action_size):
        raise MindseyeError(f"actions has shape {actions.shape}; expected {(env_count, action_size)}")
    if np.count_nonzero(np.isfinite(actions)) < actions.size:
        raise MindseyeError(f"actions contains {actions[~np.isfinite(actions)][0]}; expected no NaN or infinity")
    return actions

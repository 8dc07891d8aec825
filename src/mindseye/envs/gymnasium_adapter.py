"""The base class that adapts a built-in simulator to Gymnasium's spaces, options and infos."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from mindseye.conversion import convert_array, convert_integer, format_value
from mindseye.envs.batched_env import Simulator
from mindseye.envs.gymnasium_grayscale import convert_to_grayscale
from mindseye.errors import MindseyeError

if TYPE_CHECKING:
    import torch

    from mindseye.envs.cuda import CudaSimulator

MIN_FRAME_SIZE = 8
_MAX_FRAME_SIZE = 1024
_MAX_ACTION_REPEAT = 1000
_MAX_TIME_LIMIT = 10**9
_NO_TIME_LIMIT = 2**62
_GRAYSCALE_CHUNK_BYTES = 2**19  # The RGB frames of a chunk stay in the CPU's cache until they are converted.

Info = dict[str, Any]
Rngs = Sequence[np.random.Generator]


class InfoField(NamedTuple):
    """One info key for a batch: a new array of values, and a mask of the environments whose info has the key."""

    values: np.ndarray
    present: np.ndarray | None = None
    """None if every environment's info has the key."""


class GymnasiumAdapter:
    """The environment-specific part of `SimulatorEnv` and `SimulatorVectorEnv`. Its spaces are for one environment.

    Args:
        batched_env: The simulator. This allocates its state and sets its `max_steps`.
        env_count: The number of environments.
        frame_size: The height and width of an observation, or None for `default_frame_size`.
        grayscale: If True, an observation has shape (height, width).
        action_repeat: The number of simulator steps in a Gymnasium step.
        time_limit: The number of simulator steps after which an episode is truncated. Gymnasium's `TimeLimit` counts
            Gymnasium steps, so if `action_repeat` exceeds 1, None means the `max_steps` that `batched_env` came with.

    Raises:
        MindseyeError: If an option is invalid.
    """

    action_space: spaces.Space
    default_frame_size: int
    reset_option_names: tuple[str, ...]
    state_names: tuple[str, ...]
    """The arrays of `batched_env` that hold its whole state, each with a row for each environment."""
    info_state_names: tuple[str, ...]
    """Those of `state_names` that `get_info_fields` and `split_done` read."""
    has_dashboard = False

    def __init__(
        self,
        batched_env: Simulator,
        env_count: int,
        frame_size: int | None = None,
        grayscale: bool = False,
        action_repeat: int = 1,
        time_limit: int | None = None,
    ) -> None:
        if not isinstance(grayscale, bool | np.bool):
            raise MindseyeError(f"grayscale is {format_value(grayscale)}; expected True or False")
        self.grayscale = bool(grayscale)
        self.frame_size = self.default_frame_size
        if frame_size is not None:
            self.frame_size = convert_integer("frame_size", frame_size, MIN_FRAME_SIZE, _MAX_FRAME_SIZE)
        self.action_repeat = convert_integer("action_repeat", action_repeat, 1, _MAX_ACTION_REPEAT)
        if time_limit is not None:
            batched_env.max_steps = convert_integer("time_limit", time_limit, 1, _MAX_TIME_LIMIT)
        elif self.action_repeat == 1:
            batched_env.max_steps = _NO_TIME_LIMIT
        self.env_count = env_count
        self.batched_env = batched_env
        self.batched_env.allocate(env_count)
        self._rgb_shape = self.frame_size, self.frame_size, 3
        self.observation_shape = self._rgb_shape[:2] if grayscale else self._rgb_shape
        self.observation_space = spaces.Box(0, 255, self.observation_shape, np.uint8)

    def reset(self, env_indices: np.ndarray, rngs: Rngs, options: Info) -> None:
        """Restart each of `env_indices` with the corresponding element of `rngs` and Gymnasium's reset `options`."""
        raise NotImplementedError

    def to_simulator_actions(self, actions: np.ndarray) -> np.ndarray:
        """Convert a batch of Gymnasium actions to the simulator's units."""
        raise NotImplementedError

    def split_done(self, env_indices: np.ndarray, done: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the terminated and truncated flags of `env_indices`, whose last step returned `done`."""
        raise NotImplementedError

    def get_info_fields(self) -> dict[str, InfoField]:
        """Return the current infos of all environments, by key."""
        raise NotImplementedError

    def render(self, env_index: int, mode: str) -> np.ndarray:
        """Return the result of `gymnasium.Env.render` for one environment and the render mode `mode`."""
        raise NotImplementedError

    def get_attribute(self, env_index: int, name: str) -> Any:
        """Return one environment's attribute. Raises `AttributeError` if there is none by that name."""
        raise NotImplementedError

    def create_cuda_simulator(self, device: torch.device) -> CudaSimulator:
        """Return a simulator on `device` whose host is `batched_env`."""
        raise NotImplementedError

    def render_rgb_into(self, env_indices: np.ndarray, frames: np.ndarray) -> None:
        """Render into `frames`, contiguous uint8 (len(env_indices), frame_size, frame_size, 3). Thread-safe."""
        self.batched_env.render_into(env_indices, frames)

    def render_observations_into(self, env_indices: np.ndarray, observations: np.ndarray) -> None:
        """Render into `observations`, contiguous uint8 (len(env_indices), *observation_shape). Thread-safe."""
        if not self.grayscale:
            self.render_rgb_into(env_indices, observations)
            return
        chunk_size = max(_GRAYSCALE_CHUNK_BYTES // (3 * self.frame_size**2), 1)
        buffer = np.empty((min(chunk_size, len(env_indices)), *self._rgb_shape), np.uint8)
        for start in range(0, len(env_indices), chunk_size):
            chunk = slice(start, start + chunk_size)
            frames = buffer[: len(env_indices) - start]
            self.render_rgb_into(env_indices[chunk], frames)
            convert_to_grayscale(frames, observations[chunk])

    def get_state_arrays(self) -> dict[str, np.ndarray]:
        """Return the simulator's own state arrays, by name. They are not copies."""
        return {name: getattr(self.batched_env, name) for name in self.state_names}

    def scale_render_fps(self, metadata: Info) -> Info:
        """Return a copy of `metadata` whose `render_fps` plays a video of Gymnasium steps in real time."""
        return metadata | (
            {"render_fps": metadata["render_fps"] / self.action_repeat} if self.action_repeat > 1 else {}
        )


def check_render_mode(mode: str | None, metadata: Info) -> None:
    """Raise `MindseyeError` unless `mode` is None or in `metadata["render_modes"]`."""
    if mode not in (None, *metadata["render_modes"]):
        raise MindseyeError(f"render_mode is {mode!r}; expected None or one of {metadata['render_modes']}")


def convert_reset_options(options: Any, names: Collection[str]) -> Info:
    """Return `options` as a new dict. Raises `MindseyeError` unless it is None or a mapping with keys in `names`."""
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise MindseyeError(f"options is {format_value(options)}; expected a dict or None")
    for name in options:
        if name not in names:
            raise MindseyeError(f"options has the unknown key {format_value(name)}; expected only {list(names)}")
    return dict(options)


def convert_actions(name: str, actions: Any, space: gymnasium.Space) -> np.ndarray:
    """Return `actions` as an array. Raises `MindseyeError`, naming `name`, unless it has the shape of `space`."""
    array = actions if type(actions) is np.ndarray and actions.dtype.kind == "f" else convert_array(name, actions)
    if array.shape != space.shape:
        raise MindseyeError(f"{name} has shape {array.shape}; expected {space.shape}")
    return array


def get_env_info(info_fields: dict[str, InfoField], env_index: int) -> Info:
    """Return one environment's info dict, with scalars as Python numbers."""
    return {
        name: values[env_index] if values.ndim > 1 else values.item(env_index)
        for name, (values, present) in info_fields.items()
        if present is None or present[env_index]
    }

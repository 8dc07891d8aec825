"""`AgentInterface`: the conversions between an environment's observations and actions and an agent's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from mindseye.conversion import convert_floats, convert_integer, convert_pixels
from mindseye.errors import MindseyeError

MAX_IMAGE_SIDE = 4096
_MIN_SPARSE_RESIZE_PIXELS = 128 * 128  # Smaller images gain too little to justify importing SciPy in each worker.

ImageSide = Annotated[int, Meta(ge=1, le=MAX_IMAGE_SIDE)]
ConstantFactory = Callable[[Any], Any]
"""Converts a constant to the caller's array type, so that one implementation serves NumPy, PyTorch and ONNX export."""


@dataclass(frozen=True)
class AgentInterface:
    """An agent's observation format, crop, frame size and action mapping. The field names are keys in stored files.

    An agent action is the controller's output in [-1, 1]. An environment action is what `BatchedEnv.step` takes: the
    agent action after the dead zone, `action_matrix`, `action_offset` and clipping. A Gymnasium action is what the
    corresponding `gymnasium.Env` takes. The constructor raises `ValueError` for inconsistent action fields.
    """

    observation_shape: Annotated[tuple[ImageSide, ...], Meta(min_length=2, max_length=3)]
    rows: ImageSide
    """The crop height, from the top of an observation. The crop is resized to (frame_size, frame_size)."""
    frame_size: ImageSide
    action_matrix: tuple[tuple[float, ...], ...]
    """Shape (environment action size, agent action size)."""
    action_offset: tuple[float, ...]
    action_low: tuple[float, ...]
    action_high: tuple[float, ...]
    action_prior: tuple[float, ...]
    """The mean output bias of randomly initialized controllers."""
    dead_zone: tuple[float, ...] = ()
    """For each agent action, the magnitude up to which it maps to 0. Larger magnitudes are rescaled to (0, 1]."""
    rest_action: int | None = None
    """The index of an action that can zero all actions: as it goes from 0 to -0.5, every dead zone widens to 1."""
    gym_divisor: tuple[float, ...] = ()
    """Divides an environment action to give the Gymnasium action. Empty if their units are the same."""
    first_choice: int | None = None
    """`Discrete.start`, or None for continuous actions. The discrete action is this plus the argmax of the outputs."""
    observation_key: str = ""
    rendered: bool = False
    """True if the pixels come from `env.render()` instead of the observation."""
    channels_first: bool = False
    pixel_range: tuple[float, float] | None = None
    """The values of black and white, or None for uint8 pixels from 0 to 255."""

    def __post_init__(self) -> None:
        lengths = [len(each) for each in (self.action_matrix, self.action_offset, self.action_low, self.action_high)]
        if len(set(lengths)) != 1:
            raise ValueError(
                f"action_matrix, action_offset, action_low and action_high have lengths {lengths}; "
                "expected equal lengths"
            )
        row_lengths = sorted(set(map(len, self.action_matrix)))
        if row_lengths != [self.action_size]:
            raise ValueError(
                f"action_matrix has row lengths {row_lengths}; expected {self.action_size}, the length of action_prior"
            )
        if len(self.dead_zone) not in (0, self.action_size) or not all(0 <= zone < 1 for zone in self.dead_zone):
            raise ValueError(f"dead_zone is {self.dead_zone}; expected 0 or {self.action_size} values in [0, 1)")
        if self.rest_action is not None and not (self.dead_zone and 0 <= self.rest_action < self.action_size):
            raise ValueError(
                f"rest_action is {self.rest_action} and dead_zone is {self.dead_zone}; "
                f"expected an index in range({self.action_size}) and a non-empty dead_zone"
            )

    @property
    def action_size(self) -> int:
        return len(self.action_prior)

    @property
    def rgb_shape(self) -> tuple[int, ...]:
        """The shape of `convert_to_rgb`'s result: (height, width, 3)."""
        return *self.observation_shape[self.channels_first :][:2], 3

    def describe_pixels(self) -> str:
        """Return the pixel source, shape and value range as text."""
        source = "env.render()" if self.rendered else "the observation"
        source += f"'s {self.observation_key!r}" if self.observation_key else ""
        black, white = self.pixel_range or (0, 255)
        return f"{source} {self.observation_shape} from {black:g} to {white:g}"

    def describe_actions(self) -> str:
        """Return the action space as text, in the Gymnasium environment's units."""
        if self.first_choice is not None:
            return f"Discrete({len(self.action_low)}, start={self.first_choice})"
        bounds = (np.divide(each, self.gym_divisor or 1).tolist() for each in (self.action_low, self.action_high))
        low, high = (", ".join(f"{value:g}" for value in each) for each in bounds)
        return f"Box([{low}], [{high}])"

    def check_compatible(self, env_name: str, env_interface: AgentInterface) -> None:
        """Raise `MindseyeError` unless the environment has this agent's pixels and action space."""
        for kind, describe in (
            ("pixels", AgentInterface.describe_pixels),
            ("actions", AgentInterface.describe_actions),
        ):
            if describe(env_interface) != describe(self):
                raise MindseyeError(
                    f"{env_name} has {kind} {describe(env_interface)}, but the agent needs {describe(self)}"
                )

    def convert_to_rgb(self, observation: Any) -> np.ndarray:
        """Return `observation` as uint8 (height, width, 3). Raises `MindseyeError` if it has another format."""
        if isinstance(observation, tuple) and observation and isinstance(observation[-1], Mapping):
            raise MindseyeError("the observation is a tuple from reset or step; expected its first element")
        if self.observation_key and isinstance(observation, Mapping):
            observation = observation.get(self.observation_key)
        if self.pixel_range:
            black, white = self.pixel_range
            image = convert_floats("the observation", observation, self.observation_shape)
            image = ((image - black) * (255 / (white - black))).clip(0, 255).round().astype(np.uint8)
        else:
            image = convert_pixels("the observation", observation, self.observation_shape)
        image = np.moveaxis(image, 0, -1) if self.channels_first else np.atleast_3d(image)
        return image if image.shape[2] == 3 else image.repeat(3, 2)

    def frame(self, observation: Any) -> np.ndarray:
        """Return `observation` cropped and resized to the encoder's input: uint8 (frame_size, frame_size, 3)."""
        return resize_by_area(self.convert_to_rgb(observation)[: self.rows], self.frame_size)

    def to_env_actions(self, actions: Any, to_constant: ConstantFactory = np.array) -> Any:
        """Map agent `actions` (..., action_size) in [-1, 1] to environment actions."""
        if self.dead_zone:
            zone = to_constant(self.dead_zone)
            slope = 1 - zone
            if self.rest_action is not None:
                zone = zone.clip(min=-2 * actions[..., self.rest_action, None])
            actions = (actions - actions.clip(-zone, zone)) / slope
        mapped = actions @ to_constant(self.action_matrix).T + to_constant(self.action_offset)
        return mapped.clip(to_constant(self.action_low), to_constant(self.action_high))

    def to_gymnasium_values(self, action: Any, to_constant: ConstantFactory = np.array) -> Any:
        """Map one environment `action` to Gymnasium's units, or to a discrete index, with no cast or clipping."""
        if self.first_choice is not None:
            return action.argmax() + self.first_choice
        return action / to_constant(self.gym_divisor) if self.gym_divisor else action

    def to_gymnasium_action(self, action: np.ndarray) -> Any:
        """Map one environment `action` to an element of the Gymnasium action space: an int or a float32 array."""
        values = self.to_gymnasium_values(action)
        if not values.ndim:
            return int(values)
        # Rounding to float32 could cross a float64 bound, so the bounds are rounded inward.
        low, high = _round_bounds_inward(self.action_low, self.action_high, self.gym_divisor)
        return np.minimum(np.maximum(values.astype(np.float32), low), high)

    def to_agent_action(self, gymnasium_action: Any) -> np.ndarray:
        """Return an agent action (action_size,) that maps approximately to `gymnasium_action`."""
        if self.first_choice is not None:
            choice = convert_integer(
                "action", gymnasium_action, self.first_choice, self.first_choice + self.action_size - 1
            )
            return np.where(np.arange(self.action_size) == choice - self.first_choice, 1.0, -1.0)
        gymnasium_action = convert_floats("action", gymnasium_action, (len(self.action_low),))
        matrix = np.array(self.action_matrix)
        centered_action = np.multiply(gymnasium_action, self.gym_divisor or 1) - self.action_offset
        return (centered_action @ np.divide(1, matrix, np.zeros(matrix.shape), where=matrix != 0)).clip(-1, 1)


@lru_cache
def _round_bounds_inward(
    low: tuple[float, ...], high: tuple[float, ...], divisor: tuple[float, ...]
) -> tuple[np.ndarray, np.ndarray]:
    exact_low, exact_high = np.divide([low, high], divisor or 1)
    rounded_low, rounded_high = exact_low.astype(np.float32), exact_high.astype(np.float32)
    return (
        np.where(rounded_low < exact_low, np.nextafter(rounded_low, rounded_high), rounded_low),
        np.where(rounded_high > exact_high, np.nextafter(rounded_high, rounded_low), rounded_high),
    )


def compute_area_means(image: Any, size: int, to_constant: ConstantFactory = np.asarray) -> Any:
    """Resample the float `image` (height, width, channels) to (size, size, channels) by area averaging."""
    height, width, _ = image.shape
    resized_rows = (to_constant(_compute_area_weights(height, size)) @ image.reshape(height, -1)).reshape(
        size, width, -1
    )
    return to_constant(_compute_area_weights(width, size)) @ resized_rows


def resize_by_area(image: np.ndarray, size: int) -> np.ndarray:
    """Return the uint8 `image` (height, width, channels) resized to (size, size, channels) by area averaging."""
    if image.shape[:2] == (size, size):
        return image.copy()
    is_large = image.shape[0] * image.shape[1] >= _MIN_SPARSE_RESIZE_PIXELS
    compute_means = _compute_area_means_sparsely if is_large else compute_area_means
    return (compute_means(image.astype(np.float32, order="C"), size) + 0.5).astype(np.uint8, order="C")


def _compute_area_means_sparsely(image: np.ndarray, size: int) -> np.ndarray:
    """`compute_area_means` with sparse weights. Pillow's and PyTorch's box filters ignore fractional coverage."""
    height, width, _ = image.shape
    resized_rows = (_build_sparse_area_weights(height, size) @ image.reshape(height, -1)).reshape(size, width, -1)
    resized_columns = _build_sparse_area_weights(width, size) @ resized_rows.swapaxes(0, 1).reshape(width, -1)
    return resized_columns.reshape(size, size, -1).swapaxes(0, 1)


@lru_cache
def _build_sparse_area_weights(input_size: int, output_size: int) -> Any:
    from scipy.sparse import csr_array

    return csr_array(_compute_area_weights(input_size, output_size))


@lru_cache
def _compute_area_weights(input_size: int, output_size: int) -> np.ndarray:
    """Return (output_size, input_size): the fraction of each output pixel that each input pixel covers."""
    cumulative_coverage = np.clip(np.linspace(0, input_size, output_size + 1)[:, None] - np.arange(input_size), 0, 1)
    return (np.diff(cumulative_coverage, axis=0) * output_size / input_size).astype(np.float32)

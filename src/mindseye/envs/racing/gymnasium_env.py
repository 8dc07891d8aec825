"""`mindseye/CarRacing-v0`, single and natively batched."""

from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from mindseye.conversion import convert_floats
from mindseye.envs.gymnasium_adapter import GymnasiumAdapter, Info, InfoField, Rngs
from mindseye.envs.gymnasium_env import SimulatorEnv
from mindseye.envs.gymnasium_vector_env import SimulatorVectorEnv
from mindseye.envs.racing.env import BatchedRacingEnv, read_telemetry
from mindseye.envs.racing.gymnasium_attributes import ATTRIBUTE_GETTERS
from mindseye.envs.racing.renderer import PYGAME_COLOR_OFFSET
from mindseye.errors import MindseyeError

if TYPE_CHECKING:
    import torch

    from mindseye.envs.cuda import CudaSimulator

_DISCRETE_ACTIONS = np.array([(0, 0, 0), (0.6, 0, 0), (-0.6, 0, 0), (0, 0.2, 0), (0, 0, 0.8)])
_RENDER_SHAPES = {"rgb_array": (400, 600, 3), "state_pixels": (96, 96, 3)}
_VISITED_COUNT_AT_FIRST_TILE = 2  # Box2D's visited tile count when it reports contact with tile 0, at the reset.


class RacingAdapter(GymnasiumAdapter):
    """The adapter of `mindseye/CarRacing-v0`, with CarRacing-v3's options and its base class'. `verbose` is ignored.

    With a `frame_size`, an observation is the view above the dashboard.
    """

    batched_env: BatchedRacingEnv
    default_frame_size = 96
    reset_option_names = ("randomize",)
    state_names = ("cars", "laps", "tracks", "tile_counts", "colors")
    info_state_names = ("cars", "laps")

    def __init__(
        self,
        env_count: int,
        verbose: bool = False,
        lap_complete_percent: float = 0.95,
        domain_randomize: bool = False,
        continuous: bool = True,
        frame_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(BatchedRacingEnv(), env_count, frame_size, **options)
        self.has_dashboard = frame_size is None
        self._lap_complete_percent = convert_floats("lap_complete_percent", lap_complete_percent, ()).item()
        self._domain_randomize = domain_randomize
        self._continuous = continuous
        continuous_space = spaces.Box(np.array([-1, 0, 0], np.float32), np.ones(3, np.float32))
        self.action_space = continuous_space if continuous else spaces.Discrete(len(_DISCRETE_ACTIONS))
        if domain_randomize:
            self._randomize_colors(np.arange(env_count), [np.random.default_rng() for _ in range(env_count)])

    def _randomize_colors(self, env_indices: np.ndarray, rngs: Rngs) -> None:
        for env_index, rng in zip(env_indices, rngs, strict=True):
            road_color, field_color = rng.uniform(0, 210, (2, 3))
            patch_color = field_color + 20 * np.eye(3)[rng.integers(3)]
            self.batched_env.colors[env_index] = (
                np.floor([road_color, field_color, patch_color]) - PYGAME_COLOR_OFFSET
            ).clip(min=0)

    def reset(self, env_indices: np.ndarray, rngs: Rngs, options: dict[str, Any]) -> None:
        if self._domain_randomize and options.get("randomize", True):
            self._randomize_colors(env_indices, rngs)
        self.batched_env.restart(env_indices, rngs)
        # Gymnasium checks `lap_complete_percent` only on the first contact with tile 0, which is at the reset.
        visited_fractions = _VISITED_COUNT_AT_FIRST_TILE / self.batched_env.tile_counts[env_indices]
        self.batched_env.laps["finishes_at_start"][env_indices] = visited_fractions > self._lap_complete_percent

    def to_simulator_actions(self, actions: np.ndarray) -> np.ndarray:
        if self._continuous:
            return actions
        action_count = len(_DISCRETE_ACTIONS)
        is_integer_vector = actions.ndim == 1 and actions.dtype.kind in "iu"
        if not (is_integer_vector and ((actions >= 0) & (actions < action_count)).all()):
            raise MindseyeError(
                f"actions is {actions.tolist()!r:.60}; expected integers from 0 to {action_count - 1} "
                "with continuous=False"
            )
        return _DISCRETE_ACTIONS[actions]

    def split_done(self, env_indices: np.ndarray, done: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        laps = self.batched_env.laps[env_indices]
        return laps["terminated"], laps["frame_count"] >= self.batched_env.max_steps

    def get_info_fields(self) -> dict[str, InfoField]:
        poses = np.empty((self.env_count, 3))
        speeds = np.empty(self.env_count)
        laps = self.batched_env.laps
        any_terminated = read_telemetry(self.batched_env.cars, laps, poses, speeds)
        fields = {"pose": InfoField(poses), "speed": InfoField(speeds)}
        if any_terminated:
            fields["lap_finished"] = InfoField(laps["finished"].copy(), laps["terminated"])
        return fields

    def render_rgb_into(self, env_indices: np.ndarray, frames: np.ndarray) -> None:
        self.batched_env.render_unchecked(env_indices, frames, self.has_dashboard)

    def render(self, env_index: int, mode: str) -> np.ndarray:
        frames = np.empty((1, *_RENDER_SHAPES[mode]), np.uint8)
        self.batched_env.render_into(np.array([env_index]), frames)
        return frames[0]

    def create_cuda_simulator(self, device: torch.device) -> CudaSimulator:
        from mindseye.envs.racing.cuda import CudaRacingSimulator

        return CudaRacingSimulator(self.batched_env, device)

    def get_attribute(self, env_index: int, name: str) -> Any:
        if name in ATTRIBUTE_GETTERS and self.batched_env.tile_counts[env_index]:
            return ATTRIBUTE_GETTERS[name](self.batched_env, env_index)
        options = {
            "continuous": self._continuous,
            "domain_randomize": self._domain_randomize,
            "lap_complete_percent": self._lap_complete_percent,
        }
        if name not in options:
            raise AttributeError(f"the racing environment has no attribute {name!r}, or has not been reset")
        return options[name]


_METADATA: Info = {"render_modes": list(_RENDER_SHAPES), "render_fps": 50}


class CarRacingEnv(SimulatorEnv):
    """`mindseye/CarRacing-v0`. `RacingAdapter` lists its options."""

    metadata = _METADATA
    adapter_class = RacingAdapter


class CarRacingVectorEnv(SimulatorVectorEnv):
    """The natively batched `mindseye/CarRacing-v0`."""

    metadata = _METADATA
    adapter_class = RacingAdapter

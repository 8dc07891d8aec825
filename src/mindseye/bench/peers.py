"""The peers, which are other CarRacing simulators, and a scripted policy that keeps the cars on the road."""

import importlib.util
import warnings
from typing import Any

import gymnasium
import numpy as np

ENVPOOL = "envpool's CarRacing-v3"
GYMNASIUM = "Gymnasium's CarRacing-v3"
REINFORS = "reinfors' car_racing, which has discrete actions"
ZOOM_FRAME_COUNT = 50
"""The length of an episode's initial zoom. The peers are slowest in it, so their short benchmarks start after it."""
TARGET_SPEED = 45.0
"""The scripted policy's speed, in track units per second."""
VIEW_ROW_COUNT = 84
"""The rows of an observation above the dashboard."""

_REQUIRED_MODULES = {ENVPOOL: ["envpool"], GYMNASIUM: ["Box2D", "pygame"], REINFORS: ["reinfors"]}
_LOOKAHEAD_ROW_FRACTION = 0.68  # Of the frame's height.
_ROAD_GREEN_THRESHOLD = 150  # The green channel of the road is below this, and that of the grass is above it.
_SPEED_PIXEL_INDEX = 91, 13, 0  # The dashboard's speed bar reaches this pixel at about `TARGET_SPEED`.


def is_peer_installed(peer: str) -> bool:
    """Return True if the modules of `peer`, one of `ENVPOOL`, `GYMNASIUM` and `REINFORS`, are installed."""
    return all(map(importlib.util.find_spec, _REQUIRED_MODULES[peer]))


class ReinforsEnv(gymnasium.Env):
    """A Gymnasium adapter, which reinfors lacks for this environment. It applies the nearest discrete action."""

    _IDLE, _RIGHT, _LEFT, _GAS = range(4)

    def __init__(self) -> None:
        reinfors = importlib.import_module("reinfors")
        self._env = reinfors.Env(reinfors.games.CarRacing(), seed=0)

    def _get_observation(self) -> np.ndarray:
        return self._env.observe(0).transpose(1, 2, 0)

    def reset(self, **_: Any) -> tuple[np.ndarray, dict]:
        self._env.reset()
        return self._get_observation(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        steering, gas, _ = action
        turn = self._RIGHT if steering > 0 else self._LEFT
        self._env.step({0: turn if abs(steering) > 0.1 else self._GAS if gas else self._IDLE})
        return self._get_observation(), 0.0, self._env.done(), False, {}


def create_peer_env(peer: str, env_count: int, thread_count: int = 1) -> Any:
    """Return the vector environment of `peer`, `GYMNASIUM` or `ENVPOOL`. Only envpool uses `thread_count`."""
    if peer == GYMNASIUM:
        return gymnasium.make_vec("CarRacing-v3", env_count, "sync")
    with warnings.catch_warnings(action="ignore"):
        envpool = importlib.import_module("envpool")
        return envpool.make("CarRacing-v3", env_type="gymnasium", num_envs=env_count, num_threads=thread_count)


def compute_scripted_actions(frames: np.ndarray, gas_mask: np.ndarray) -> np.ndarray:
    """Return actions (cars, 3) that steer toward the road in `frames` (cars, rows, columns, 3).

    The cars in `gas_mask` (cars,) accelerate.
    """
    road_mask = frames[:, int(_LOOKAHEAD_ROW_FRACTION * frames.shape[1]), :, 1] < _ROAD_GREEN_THRESHOLD
    road_center = road_mask @ np.linspace(-1, 1, road_mask.shape[1]) / road_mask.sum(1).clip(min=1)
    return np.column_stack([road_center, 0.3 * gas_mask, 0 * gas_mask]).astype(np.float32)


def compute_actions_from_observations(observations: np.ndarray) -> np.ndarray:
    """Return the scripted actions for `observations` (cars, 96, 96, 3), with the speed read from the dashboard."""
    return compute_scripted_actions(observations[:, :VIEW_ROW_COUNT], observations[:, *_SPEED_PIXEL_INDEX] < 128)

"""The `CarRacing-v3` attributes that reward wrappers read, as snapshots of one simulated episode."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from mindseye.envs.racing.car import FRAME_SECONDS, FRONT_WHEEL_COUNT, WHEEL_COUNT, get_hull_origin
from mindseye.envs.racing.env import BatchedRacingEnv, compute_lap_reward
from mindseye.envs.racing.track import compute_bearings


class Vector(NamedTuple):
    """A read-only substitute for Box2D's `b2Vec2`."""

    x: float
    y: float

    @property
    def length(self) -> float:
        return math.hypot(self.x, self.y)


def _get_tiles(env: BatchedRacingEnv, env_index: int) -> np.ndarray:
    return env.tracks[env_index, : env.tile_counts[env_index]]


def _get_track(env: BatchedRacingEnv, env_index: int) -> list[tuple[float, ...]]:
    tiles = _get_tiles(env, env_index)
    columns = compute_bearings(tiles), tiles["heading"], tiles["x"], tiles["y"]
    return list(zip(*(column.tolist() for column in columns), strict=True))


def _get_car(env: BatchedRacingEnv, env_index: int) -> SimpleNamespace:
    """A wheel's `tiles` holds the index of the nearest tile if it is on the road, and is empty on grass."""
    car = env.cars[env_index]
    tiles = _get_tiles(env, env_index)
    hull = SimpleNamespace(
        position=Vector(*get_hull_origin(car)),
        linearVelocity=Vector(car["vx"].item(), car["vy"].item()),
        angle=car["heading"].item(),
        angularVelocity=car["yaw_rate"].item(),
    )
    wheels = []
    for index in range(WHEEL_COUNT):
        position = Vector(car["wheel_x"][index].item(), car["wheel_y"][index].item())
        nearest_tile = np.hypot(tiles["x"] - position.x, tiles["y"] - position.y).argmin().item()
        wheel = SimpleNamespace(
            position=position,
            linearVelocity=Vector(car["wheel_vx"][index].item(), car["wheel_vy"][index].item()),
            angle=car["wheel_heading"][index].item(),
            omega=car["spin"][index].item(),
            phase=car["phase"][index].item(),
            gas=car["gas"].item() if index >= FRONT_WHEEL_COUNT else 0.0,
            joint=SimpleNamespace(angle=car["wheel_heading"][index].item() - hull.angle),
            tiles={nearest_tile} if car["on_road"][index] else set(),
        )
        wheels.append(wheel)
    return SimpleNamespace(hull=hull, wheels=wheels)


def _get_reward(env: BatchedRacingEnv, env_index: int) -> float:
    lap = env.laps[env_index]
    return compute_lap_reward(lap["visited_count"], lap["tile_count"], lap["frame_count"])


ATTRIBUTE_GETTERS: dict[str, Callable[[BatchedRacingEnv, int], Any]] = {
    "car": _get_car,
    "track": _get_track,
    "reward": _get_reward,
    "prev_reward": lambda env, index: _get_reward(env, index) if env.laps["frame_count"][index] else 0.0,
    "tile_visited_count": lambda env, index: env.laps["visited_count"][index].item(),
    "t": lambda env, index: FRAME_SECONDS * (env.laps["frame_count"][index].item() + 1),
}

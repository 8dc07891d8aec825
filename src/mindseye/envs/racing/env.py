"""The batched racing environment: CarRacing-v3's rules for a batch of cars, each on its own track."""

import math
import threading
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from mindseye.envs.batched_env import StepResult, restart_distinct_seeds, validate_actions, validate_env_indices
from mindseye.envs.kernels import Record, kernel
from mindseye.envs.racing.car import (
    CAR,
    FRAME_SECONDS,
    WHEEL_COUNT,
    apply_controls,
    get_hull_origin,
    integrate_car,
    place_car,
)
from mindseye.envs.racing.contact import update_tile_contacts
from mindseye.envs.racing.dashboard import count_view_rows, render_dashboard
from mindseye.envs.racing.raster import create_canvas
from mindseye.envs.racing.renderer import DEFAULT_COLORS, VIEW, render_views
from mindseye.envs.racing.track import FIELD_EDGE, MAX_TILES, TILE, build_track
from mindseye.envs.racing.view_sampling import POSE_UNITS, sample_scenes, sample_views

MAX_FRAMES = 1000
_LAP_REWARD = 1000.0
_FRAME_PENALTY = 0.1
_OFF_FIELD_REWARD = -100.0

_PREVIEW_SHAPE = 448, 640

_LAP = np.dtype(
    [
        ("tile_count", "i8"),
        ("visited_count", "i8"),
        ("rewarded_count", "i8"),  # the visited tiles whose reward has been returned
        ("frame_count", "i8"),
        ("finishes_at_start", "?"),  # the first frame ends the lap, for a tiny `lap_complete_percent`
        ("finished", "?"),
        ("terminated", "?"),
        ("done", "?"),
    ],
    align=True,
)


def _create_view_canvas(height: int, width: int, dashboard: bool) -> np.ndarray:
    return create_canvas(count_view_rows(height) if dashboard else height, width)


class _CanvasCache(threading.local):
    """A thread-local cache of canvases. Rendering leaves a canvas zeroed, so it can be reused."""

    def __init__(self) -> None:
        self.get = lru_cache(4)(_create_view_canvas)


_canvases = _CanvasCache()


class BatchedRacingEnv:
    """A `Simulator` and `ViewSampler` of CarRacing-v3. An action is (steer, gas, brake), and a step is one frame."""

    steps_per_second = 1 / FRAME_SECONDS
    batch_size = 128

    def __init__(self, max_steps: int = MAX_FRAMES) -> None:
        self.max_steps = max_steps
        self.allocate(0)

    def allocate(self, env_count: int) -> None:
        self.cars = np.zeros(env_count, CAR)
        self.laps = np.zeros(env_count, _LAP)
        self.tracks = np.zeros((env_count, MAX_TILES), TILE)
        self.tile_counts = np.zeros(env_count, np.int64)
        self.colors = np.tile(DEFAULT_COLORS, (env_count, 1, 1))

    def restart(self, env_indices: np.ndarray, rngs: Sequence[np.random.Generator]) -> None:
        env_indices = validate_env_indices(env_indices, len(self.cars))
        self.cars[env_indices] = 0
        self.laps[env_indices] = 0
        self.tile_counts[env_indices] = [
            build_track(rng, self.tracks[env_index]) for env_index, rng in zip(env_indices, rngs, strict=True)
        ]
        self.laps["tile_count"][env_indices] = self.tile_counts[env_indices]
        _start_episodes(self.cars, self.laps, self.tracks, env_indices)

    def reset(self, seeds: np.ndarray) -> None:
        self.allocate(len(seeds))
        source_indices = restart_distinct_seeds(self, seeds)
        self.cars = self.cars[source_indices]
        self.laps = self.laps[source_indices]
        self.tile_counts = self.tile_counts[source_indices]
        self.tracks = self.tracks.view(np.uint8)[source_indices].view(TILE)  # Bytes copy faster than records.

    def step(self, env_indices: np.ndarray, actions: np.ndarray, repeat: int) -> StepResult:
        env_indices = validate_env_indices(env_indices, len(self.cars))
        result = StepResult(np.zeros(len(env_indices)), np.zeros(len(env_indices), bool))
        actions = validate_actions(actions, len(env_indices), 3)
        _step_car_batch(self.cars, self.laps, self.tracks, env_indices, actions, repeat, self.max_steps, *result)
        return result

    def render_frames(self, env_indices: np.ndarray, size: int) -> np.ndarray:
        return self.render_rectangle(env_indices, size, size)

    def render_rectangle(self, env_indices: np.ndarray, height: int, width: int) -> np.ndarray:
        """Render the view above the dashboard (84 x 96 in Gymnasium), as uint8 (len(env_indices), height, width, 3)."""
        frames = np.empty((len(env_indices), height, width, 3), np.uint8)
        self.render_into(env_indices, frames, dashboard=False)
        return frames

    def render_into(self, env_indices: np.ndarray, frames: np.ndarray, dashboard: bool = True) -> None:
        self.render_unchecked(validate_env_indices(env_indices, len(self.cars)), frames, dashboard)

    def render_unchecked(self, env_indices: np.ndarray, frames: np.ndarray, dashboard: bool) -> None:
        """`render_into` for `env_indices` that are known to be valid."""
        _, height, width, _ = frames.shape
        canvas = _canvases.get(height, width, dashboard)
        render_views(self.compute_views(env_indices), self.tracks, self.tile_counts, env_indices, canvas, frames)
        if dashboard:
            _render_dashboards(self.cars, self.laps, env_indices, frames)

    def compute_views(self, env_indices: np.ndarray) -> np.ndarray:
        """Return the camera of each of `env_indices`, which must already be validated."""
        views = np.empty(len(env_indices), VIEW)
        _set_views(self.cars, self.laps, self.colors, env_indices, views)
        return views

    def render_preview(self, env_index: int) -> np.ndarray:
        return self.render_rectangle(np.array([env_index]), *_PREVIEW_SHAPE)[0]

    def get_poses(self, env_indices: np.ndarray) -> np.ndarray:
        return np.stack([self.cars[name][env_indices] for name in ("x", "y", "heading")], -1) / POSE_UNITS

    def compute_timeout_penalty(self, env_indices: np.ndarray) -> np.ndarray:
        return -_FRAME_PENALTY * (self.max_steps - self.laps["frame_count"][env_indices])

    def get_terminated(self) -> np.ndarray:
        return self.laps["terminated"]

    def get_outcomes(self) -> dict[str, np.ndarray]:
        return {"laps_finished": self.laps["finished"].astype(float), "frames": self.laps["frame_count"].astype(float)}

    sample_scenes = staticmethod(sample_scenes)
    sample_views = staticmethod(sample_views)


@kernel
def _simulate_frame(car: Record, lap: Record, tiles: np.ndarray, steer: float, gas: float, brake: float) -> None:
    # Box2D's order: tire friction uses the previous frame's contacts, and contacts are updated before integration.
    apply_controls(car, steer, gas, brake)
    lap.visited_count += update_tile_contacts(car, tiles)
    integrate_car(car)


@kernel
def _start_episodes(cars: np.ndarray, laps: np.ndarray, tracks: np.ndarray, env_indices: np.ndarray) -> None:
    for env_index in env_indices:
        first_tile = tracks[env_index, 0]
        place_car(cars[env_index], first_tile.x, first_tile.y, first_tile.heading)
        _simulate_frame(
            cars[env_index], laps[env_index], tracks[env_index, : laps[env_index].tile_count], 0.0, 0.0, 0.0
        )


@kernel
def step_car(car: Record, lap: Record, track: np.ndarray, action: np.ndarray, repeat: int, max_frames: int) -> float:
    """Apply `action` for `repeat` frames, or until `lap.done` is set. Return the sum of the rewards."""
    reward = 0.0
    for _ in range(repeat):
        _simulate_frame(car, lap, track[: lap.tile_count], action[0], action[1], action[2])
        x, y = get_hull_origin(car)
        off_field = max(abs(x), abs(y)) > FIELD_EDGE
        frame_reward = _LAP_REWARD * (lap.visited_count - lap.rewarded_count) / lap.tile_count - _FRAME_PENALTY
        reward += _OFF_FIELD_REWARD if off_field else frame_reward
        lap.rewarded_count = lap.visited_count
        lap.frame_count += 1
        lap.finished = (lap.visited_count == lap.tile_count or lap.finishes_at_start) and not off_field
        lap.terminated = lap.finished or off_field
        lap.done = lap.terminated or lap.frame_count >= max_frames
        if lap.done:
            break
    return reward


@kernel
def _step_car_batch(
    cars: np.ndarray,
    laps: np.ndarray,
    tracks: np.ndarray,
    env_indices: np.ndarray,
    actions: np.ndarray,
    repeat: int,
    max_frames: int,
    rewards: np.ndarray,
    done: np.ndarray,
) -> None:
    for index, env_index in enumerate(env_indices):
        rewards[index] = step_car(
            cars[env_index], laps[env_index], tracks[env_index], actions[index], repeat, max_frames
        )
        done[index] = laps[env_index].done


@kernel
def set_view(car: Record, lap: Record, view: Record) -> None:
    """Set every field of `view` except `colors`."""
    view.x, view.y = get_hull_origin(car)
    view.heading = car.heading
    view.frame = lap.frame_count + 1  # The reset also simulates a frame.
    for wheel in range(WHEEL_COUNT):
        view.wheel_angle[wheel] = car.wheel_heading[wheel] - car.heading
        view.wheel_phase[wheel] = car.phase[wheel]


@kernel
def _set_views(
    cars: np.ndarray, laps: np.ndarray, colors: np.ndarray, env_indices: np.ndarray, views: np.ndarray
) -> None:
    for index, env_index in enumerate(env_indices):
        set_view(cars[env_index], laps[env_index], views[index])
        for surface in range(3):
            for channel in range(3):
                views[index].colors[surface, channel] = colors[env_index, surface, channel]


@kernel
def compute_lap_reward(visited_count: int, tile_count: int, frame_count: int) -> float:
    """Return an episode's cumulative reward, without the penalty for leaving the field."""
    return _LAP_REWARD * visited_count / tile_count - _FRAME_PENALTY * frame_count


@kernel
def compute_dashboard_score(lap: Record) -> float:
    """Return the score on the dashboard, which Gymnasium renders before it subtracts the last frame's penalty."""
    return compute_lap_reward(lap.visited_count, lap.tile_count, max(lap.frame_count - 1, 0))


@kernel
def _render_dashboards(cars: np.ndarray, laps: np.ndarray, env_indices: np.ndarray, frames: np.ndarray) -> None:
    for index, env_index in enumerate(env_indices):
        render_dashboard(cars[env_index], compute_dashboard_score(laps[env_index]), frames[index])


@kernel
def read_telemetry(cars: np.ndarray, laps: np.ndarray, poses: np.ndarray, speeds: np.ndarray) -> bool:
    """Fill `poses` (cars, 3) and `speeds` (cars,), and return True if any of `laps` is terminated.

    A pose is the hull's x and y, and its yaw in (-180, 180] degrees counterclockwise from +x.
    """
    any_terminated = False
    for index in range(len(cars)):
        car = cars[index]
        poses[index, 0], poses[index, 1] = get_hull_origin(car)
        yaw = math.degrees(car.heading) + 90  # Heading 0 faces +y.
        poses[index, 2] = 180 - (180 - yaw) % 360
        speeds[index] = math.sqrt(car.vx**2 + car.vy**2)
        any_terminated |= laps[index].terminated
    return any_terminated

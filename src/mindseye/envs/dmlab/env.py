"""The maze environment's start poses, reward and view sampling, with DeepMind Lab's physics and rendering."""

import threading
from functools import cache

import numpy as np

from mindseye.envs.agent_interface import resize_by_area
from mindseye.envs.batched_env import Scenes, validate_env_indices
from mindseye.envs.dmlab.engine import MAP_SHAPES, Engine
from mindseye.envs.maze.env import FRAMES_PER_STEP, BatchedMazeEnv
from mindseye.envs.maze.grid import Maze

_POSE_FIELDS = ["x", "y", "yaw"]
_camera_lock = threading.Lock()


@cache
def _get_camera_engine(map_index: int) -> Engine:
    """Return an engine that only renders views. It runs no episodes, so none of its apples is collected."""
    return Engine(list(MAP_SHAPES)[map_index])


@cache
def get_lab_layouts() -> tuple[str, ...]:
    """Return the text layout of each DeepMind Lab map."""
    return tuple(_get_camera_engine(map_index).detect_layout().to_text() for map_index in range(len(MAP_SHAPES)))


class BatchedLabEnv(BatchedMazeEnv):
    """A maze environment with one engine for each episode. Loading one takes a second, so resets reuse them.

    A maze's theme is its index among the layouts, and therefore also its map index.
    """

    batch_size = 4

    def __init__(self) -> None:
        self._engines_by_map: list[list[Engine]] = [[] for _ in MAP_SHAPES]
        super().__init__(get_lab_layouts())

    def reset(self, seeds: np.ndarray) -> None:
        super().reset(seeds)
        themes = self.episode_states["theme"]
        required_counts = np.bincount(themes, minlength=len(MAP_SHAPES))
        for map_name, engines, required_count in zip(MAP_SHAPES, self._engines_by_map, required_counts, strict=True):
            engines += [Engine(map_name) for _ in range(required_count - len(engines))]
        unused_engines = [iter(engines) for engines in self._engines_by_map]
        self._engines = [next(unused_engines[theme]) for theme in themes]
        for engine, pose in zip(self._engines, self.players[_POSE_FIELDS].tolist(), strict=True):
            engine.start_episode(pose)

    def _move_players(self, env_indices: np.ndarray) -> None:
        for env_index in env_indices:
            engine = self._engines[env_index]
            episode = self.episode_states[env_index]
            engine.apply_action(episode["turn"], episode["forward"], FRAMES_PER_STEP)
            self.players[env_index] = (*engine.get_pose(), 0, 0)

    def render_into(self, env_indices: np.ndarray, frames: np.ndarray) -> None:
        env_indices = validate_env_indices(env_indices, len(self.players))
        engines = [self._engines[env_index] for env_index in env_indices]
        frames[:] = _render_views(engines, self.players[env_indices], len(frames[0]))

    def _render_scenes(self, scenes: Scenes, mazes: list[Maze], size: int) -> np.ndarray:
        with _camera_lock:
            engines = [_get_camera_engine(mazes[index].theme) for index in scenes.geometry_indices]
            return _render_views(engines, scenes.cameras, size)


def _render_views(engines: list[Engine], poses: np.ndarray, size: int) -> np.ndarray:
    frames = [engine.render_view(pose) for engine, pose in zip(engines, poses[_POSE_FIELDS].tolist(), strict=True)]
    return np.array([resize_by_area(frame, size) for frame in frames])

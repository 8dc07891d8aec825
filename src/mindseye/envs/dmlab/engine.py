"""A wrapper of one DeepMind Lab instance, which runs `explore.lua` on one map."""

import importlib.util
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from mindseye.config.settings import FRAME_SIZE
from mindseye.envs.maze.layout import Layout
from mindseye.errors import MindseyeError

MAP_SHAPES = {"nav_maze_static_01": (5, 10), "nav_maze_static_02": (9, 15), "nav_maze_static_03": (13, 20)}
"""The size of each map in cells: (rows, columns)."""

# No-op frames around a reset. Without them the previous episode's action persists, and spawn effects cover the view.
_FRAMES_BEFORE_RESET = 8
_FRAMES_AFTER_RESET = 32

Pose = tuple[float, float, float]
"""x and y in game units, and yaw in degrees."""


@cache
def _load_lab_module() -> Any:
    """Load the extension module directly: the package's `__init__.py` imports `imp`, which Python has removed."""
    os.environ.setdefault("LP_NUM_THREADS", "0")  # Mesa's threads are slower for frames this small.
    try:
        package = importlib.util.find_spec("deepmind_lab")
        if not (package and package.origin):
            raise ModuleNotFoundError("No module named 'deepmind_lab'")
        path = Path(package.origin).with_name("deepmind_lab.so")
        spec: Any = importlib.util.spec_from_file_location("deepmind_lab", path)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # The engine reads this entry.
        spec.loader.exec_module(module)
    except ImportError as error:
        raise MindseyeError(
            f"dmlab requires DeepMind Lab ({error}); for build instructions, see "
            "https://github.com/google-deepmind/lab/tree/master/python/pip_package"
        ) from None
    return module


class Engine:
    """A DeepMind Lab instance on `map_name`, a key of `MAP_SHAPES`. Raises `MindseyeError` if it is not installed."""

    def __init__(self, map_name: str) -> None:
        self._map_name = map_name
        config = {"levelDirectory": Path(__file__).parent, "map": map_name, "fps": 60, "hasAltCameras": "true"}
        config |= dict.fromkeys(("width", "height", "frameSize"), FRAME_SIZE)
        config = {name: str(value) for name, value in config.items()}
        self._lab = _load_lab_module().Lab("explore", ["VIEW"], config, renderer="software")
        self.start_episode((50, 50, 0))

    def _write_pose(self, name: str, pose: Pose) -> None:
        self._lab.write_property(name, " ".join(map(str, pose)))

    def start_episode(self, pose: Pose) -> None:
        """Start an episode with the player at `pose`."""
        if self._lab.is_running():
            self.apply_action(0, False, _FRAMES_BEFORE_RESET)
        self._write_pose("start", pose)
        self._lab.reset(seed=0)
        self.apply_action(0, False, _FRAMES_AFTER_RESET)

    def apply_action(self, turn: int, forward: bool, frame_count: int) -> None:
        """Run `frame_count` frames. `turn` is in pixels per frame, positive to the right."""
        self._lab.step(np.array([turn, 0, 0, forward, 0, 0, 0], np.intc), frame_count)

    def get_pose(self) -> Pose:
        """Return the player's pose."""
        x, y, yaw = map(float, self._lab.read_property("pose").split())
        return x, y, yaw

    def render_view(self, pose: Pose) -> np.ndarray:
        """Return the view from `pose`, as uint8 (FRAME_SIZE, FRAME_SIZE, 3)."""
        self._write_pose("camera", pose)
        return self._lab.observations()["VIEW"]

    def detect_layout(self) -> Layout:
        """Return the map's walls, found by casting a ray between each pair of adjacent cells."""
        rows, columns = MAP_SHAPES[self._map_name]
        layout = Layout(np.ones((rows + 1, columns), bool), np.ones((rows, columns + 1), bool))
        for walls, direction in ((layout.horizontal[1:-1], "0 1"), (layout.vertical[:, 1:-1], "1 0")):
            for row, column in np.ndindex(walls.shape):
                walls[row, column] = self._lab.read_property(f"wall {column} {row} {direction}") == "true"
        return layout

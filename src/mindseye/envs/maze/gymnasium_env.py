"""`mindseye/Maze-v0`, single and natively batched."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from mindseye.conversion import convert_floats
from mindseye.envs.batched_env import validate_actions
from mindseye.envs.gymnasium_adapter import GymnasiumAdapter, Info, InfoField, Rngs
from mindseye.envs.gymnasium_env import SimulatorEnv
from mindseye.envs.gymnasium_vector_env import SimulatorVectorEnv
from mindseye.envs.maze.definition import DEFAULT_MAX_TURN
from mindseye.envs.maze.env import BatchedMazeEnv
from mindseye.envs.maze.player import MAX_TURN
from mindseye.envs.selection import EnvSelection
from mindseye.errors import MindseyeError

if TYPE_CHECKING:
    import torch

    from mindseye.envs.cuda import CudaSimulator


class MazeAdapter(GymnasiumAdapter):
    """The adapter of `mindseye/Maze-v0`. Its base class documents `options`.

    `layouts` are layout files (default: the shipped mazes), and `generated` generates a maze for each episode instead.
    `max_turn` is the turn rate of action 1.0, in pixels per frame. Raises `MindseyeError` for an invalid option.
    """

    batched_env: BatchedMazeEnv
    default_frame_size = 64
    reset_option_names = ("pose",)
    state_names = ("players", "cells", "episode_states")
    info_state_names = ("players",)

    def __init__(
        self,
        env_count: int,
        layouts: Sequence[str | Path] | None = None,
        max_turn: float = DEFAULT_MAX_TURN,
        generated: bool = False,
        **options: Any,
    ) -> None:
        max_turn = convert_floats("max_turn", max_turn, ()).item()
        if not 0 < max_turn <= MAX_TURN:
            raise MindseyeError(f"max_turn is {max_turn}; expected a number in (0, {MAX_TURN}]")
        env_config = EnvSelection("maze", layouts, generated).resolve()
        super().__init__(BatchedMazeEnv(env_config.layouts), env_count, **options)
        self._action_scale = np.array([max_turn, 1.0])
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, env_indices: np.ndarray, rngs: Rngs, options: dict[str, Any]) -> None:
        self.batched_env.restart(env_indices, rngs, options.get("pose"))

    def to_simulator_actions(self, actions: np.ndarray) -> np.ndarray:
        return validate_actions(actions, len(actions), 2).clip(-1, 1) * self._action_scale

    def split_done(self, env_indices: np.ndarray, done: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros_like(done), done

    def get_info_fields(self) -> dict[str, InfoField]:
        players = self.batched_env.players
        poses = np.empty((len(players), 3))
        poses[:, 0], poses[:, 1] = players["x"], players["y"]
        poses[:, 2] = 180 - (180 - players["yaw"]) % 360  # Wrapped to (-180, 180].
        return {"pose": InfoField(poses)}

    def render(self, env_index: int, mode: str) -> np.ndarray:
        return self.batched_env.render_preview(env_index)

    def create_cuda_simulator(self, device: torch.device) -> CudaSimulator:
        from mindseye.envs.maze.cuda import CudaMazeSimulator

        return CudaMazeSimulator(self.batched_env, device)

    def get_attribute(self, env_index: int, name: str) -> Any:
        raise AttributeError(f"the maze environment has no attribute {name!r}")


_METADATA: Info = {"render_modes": ["rgb_array"], "render_fps": 7.5}


class MazeEnv(SimulatorEnv):
    """`mindseye/Maze-v0`. `MazeAdapter` documents its options."""

    metadata = _METADATA
    adapter_class = MazeAdapter


class MazeVectorEnv(SimulatorVectorEnv):
    """The natively batched `mindseye/Maze-v0`."""

    metadata = _METADATA
    adapter_class = MazeAdapter

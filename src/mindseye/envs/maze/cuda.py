"""The maze simulator's CUDA kernels."""

from functools import cache
from typing import Any

import numpy as np

from mindseye.envs.cuda import CudaSimulator, cuda, cuda_kernel, store_column
from mindseye.envs.maze.env import compute_reward, move_player, set_controls
from mindseye.envs.maze.renderer import INDEX_ROWS, RAY_ROWS, render_strip
from mindseye.envs.maze.textures import get_atlas


@cuda_kernel
def step_players(
    players: np.ndarray,
    cells: np.ndarray,
    episode_states: np.ndarray,
    actions: np.ndarray,
    active_mask: np.ndarray,
    repeat: int,
    max_steps: int,
    rewards: np.ndarray,
    done: np.ndarray,
) -> None:
    """The maze's `CudaSimulator.step_kernel`."""
    index = cuda.grid(1)
    if index >= len(players):
        return
    rewards[index] = 0.0
    done[index] = False
    if active_mask[index]:
        player = players[index]
        maze_cells = cells[index]
        episode = episode_states[index]
        set_controls(episode, actions[index])
        for _ in range(min(repeat, max_steps - episode.step_count)):
            move_player(player, maze_cells, episode)
            rewards[index] += compute_reward(player, maze_cells, episode)
        done[index] = episode.step_count >= max_steps


@cache
def get_render_kernel(max_height: int) -> Any:
    """The maze's `CudaSimulator.get_render_kernel`."""

    @cuda_kernel
    def render_mazes(
        players: np.ndarray,
        cells: np.ndarray,
        atlas: np.ndarray,
        maze_indices: np.ndarray,
        active_mask: np.ndarray,
        height: int,
        frames: np.ndarray,
    ) -> None:
        index = cuda.blockIdx.x
        column = cuda.threadIdx.x
        width = frames.shape[2]
        if not active_mask[index]:
            return
        rays = cuda.local.array((RAY_ROWS, 1), np.float32)
        indices = cuda.local.array((INDEX_ROWS, 1), np.int32)
        strip = cuda.local.array((max_height, 1, 3), np.uint8)[:height]
        render_strip(players[index], cells[maze_indices[index]], atlas, column, width, rays, indices, strip)
        store_column(strip, column, frames[index])

    return render_mazes


class CudaMazeSimulator(CudaSimulator):
    """`BatchedMazeEnv` on a CUDA device."""

    step_kernel = step_players
    get_render_kernel = staticmethod(get_render_kernel)
    camera_name = "players"
    geometry_names = ("cells",)
    result_names = ("cells", "episode_states")

    def get_host_state(self) -> dict[str, np.ndarray]:
        return {"players": self.host.players, "cells": self.host.cells, "episode_states": self.host.episode_states}

    def get_host_constants(self) -> list[np.ndarray]:
        return [get_atlas()]

"""Scripted baseline policies for the maze. Unlike an agent, they read the true pose and the map."""

import math
from collections.abc import Callable

import numpy as np

from mindseye.envs.kernels import Record, kernel
from mindseye.envs.maze.env import FRAMES_PER_STEP, MAX_STEPS, BatchedMazeEnv
from mindseye.envs.maze.grid import CELL_SIZE
from mindseye.envs.maze.layout import SIDE_X, SIDE_Y
from mindseye.envs.maze.player import DEGREES_PER_PIXEL, to_cell_index

_MAX_RANDOM_TURN = 90  # pixels per frame
_MAX_STEERING_TURN = 200  # pixels per frame
_BATCH_SIZE = 500
# The wall follower's target cell, and the side through which it exits the previous cell.
_FOLLOWER_STATE = np.dtype([("row", "i8"), ("column", "i8"), ("side", "i8"), ("found_wall", "?")], align=True)

Policy = Callable[[int, np.ndarray], None]
"""Takes the step index, and writes every episode's action into an array (episodes, 2)."""


def _create_still_policy(env: BatchedMazeEnv, seeds: np.ndarray) -> Policy:
    return lambda step, actions: actions.fill(0)


def _create_random_policy(env: BatchedMazeEnv, seeds: np.ndarray) -> Policy:
    turns = np.array([np.random.default_rng([seed, 1]).uniform(-1, 1, MAX_STEPS) for seed in seeds])
    return lambda step, actions: np.copyto(
        actions, np.column_stack([_MAX_RANDOM_TURN * turns[:, step], np.ones(len(seeds))])
    )


def _create_wall_follower_policy(env: BatchedMazeEnv, seeds: np.ndarray) -> Policy:
    followers = np.zeros(len(seeds), _FOLLOWER_STATE)
    return lambda step, actions: _follow_walls(env.players, env.cells, followers, step == 0, actions)


def _create_planner_policy(env: BatchedMazeEnv, seeds: np.ndarray) -> Policy:
    scratch = np.zeros((2, env.cells[0].size), np.int64)
    return lambda step, actions: _steer_to_unvisited_cells(env.players, env.cells, scratch[0], scratch[1], actions)


BASELINES = {
    "still": _create_still_policy,
    "random": _create_random_policy,
    "wall follower": _create_wall_follower_policy,
    "planner": _create_planner_policy,
}


def compute_baseline_scores(env: BatchedMazeEnv, seeds: np.ndarray) -> dict[str, dict[str, float]]:
    """Return the `mean` return and the mean `cells_visited` of each of `BASELINES` on `seeds`, by name."""
    scores = {}
    for name, create_policy in BASELINES.items():
        total_reward = total_cells_visited = 0.0
        for batch_seeds in np.array_split(seeds, -(-len(seeds) // _BATCH_SIZE)):
            env.reset(batch_seeds)
            policy = create_policy(env, batch_seeds)
            env_indices = np.arange(len(batch_seeds))
            actions = np.zeros((len(batch_seeds), 2))
            for step in range(MAX_STEPS):
                policy(step, actions)
                total_reward += env.step(env_indices, actions, 1).rewards.sum()
            total_cells_visited += env.get_outcomes()["cells_visited"].sum()
        scores[name] = {
            "mean": float(total_reward / len(seeds)),
            "cells_visited": float(total_cells_visited / len(seeds)),
        }
    return scores


@kernel
def _steer_to_cell(player: Record, row: int, column: int, action: np.ndarray) -> None:
    """Set `action` to move forward while turning toward the center of cell (`row`, `column`)."""
    x, y = (column + 0.5) * CELL_SIZE - player.x, (row + 0.5) * CELL_SIZE - player.y
    heading_error = (player.yaw - math.degrees(math.atan2(y, x)) + 180) % 360 - 180
    action[0] = min(max(heading_error / (DEGREES_PER_PIXEL * FRAMES_PER_STEP), -_MAX_STEERING_TURN), _MAX_STEERING_TURN)
    action[1] = 1


@kernel
def _follow_walls(
    players: np.ndarray, cells: np.ndarray, followers: np.ndarray, is_first_step: bool, actions: np.ndarray
) -> None:
    """Move straight until a wall is reached, then follow the right-hand rule."""
    for env_index, player in enumerate(players):
        follower = followers[env_index]
        row = to_cell_index(player.y)
        column = to_cell_index(player.x)
        if is_first_step or (row == follower.row and column == follower.column):
            side = round(player.yaw / 90) % 4 if is_first_step else (follower.side - follower.found_wall) % 4
            for _ in range(4):
                if cells[env_index, row, column].wall_materials[side]:
                    side = (side + 1) % 4
                    follower.found_wall = True
            follower.row = row + SIDE_Y[side]
            follower.column = column + SIDE_X[side]
            follower.side = side
        _steer_to_cell(player, follower.row, follower.column, actions[env_index])


@kernel
def _steer_to_unvisited_cells(
    players: np.ndarray, cells: np.ndarray, queue: np.ndarray, first_hops: np.ndarray, actions: np.ndarray
) -> None:
    """Move toward the nearest unvisited cell, found by breadth-first search. Stop if there is none."""
    column_count = cells.shape[2]
    for env_index, player in enumerate(players):
        grid = cells[env_index].reshape(-1)
        for i in range(len(first_hops)):
            first_hops[i] = -1
        queue[0] = to_cell_index(player.y) * column_count + to_cell_index(player.x)
        first_hops[queue[0]] = 0
        head = 0
        tail = 1
        while head < tail and grid[queue[head]].visited:
            current = queue[head]
            for side in range(4):
                neighbor = current + SIDE_Y[side] * column_count + SIDE_X[side]
                if not grid[current].wall_materials[side] and first_hops[neighbor] < 0:
                    first_hops[neighbor] = first_hops[current] if head else neighbor
                    queue[tail] = neighbor
                    tail += 1
            head += 1
        actions[env_index, 0] = actions[env_index, 1] = 0
        if head < tail:
            row, column = divmod(first_hops[queue[head]], column_count)
            _steer_to_cell(player, row, column, actions[env_index])

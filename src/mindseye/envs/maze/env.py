"""The batched maze environment: 375 decisions of exploration, with the reward of the thesis' equation 2.4."""

from collections.abc import Sequence

import numpy as np

from mindseye.envs.batched_env import (
    Scenes,
    StepResult,
    Views,
    restart_distinct_seeds,
    rotate_offsets,
    validate_actions,
    validate_env_indices,
)
from mindseye.envs.kernels import Record, kernel
from mindseye.envs.maze.generator import MAZE_SIZES, generate_layout
from mindseye.envs.maze.grid import CELL, CELL_SIZE, Maze, build_maze_grid, stack_cells
from mindseye.envs.maze.layout import parse_layout
from mindseye.envs.maze.overview import render_overview
from mindseye.envs.maze.player import (
    CLEARANCE,
    MAX_TURN,
    PLAYER,
    move_with_collisions,
    step_player,
    to_cell_index,
    touches_wall,
)
from mindseye.envs.maze.renderer import create_scratch, render_strip
from mindseye.envs.maze.textures import THEME_COUNT, get_atlas
from mindseye.errors import MindseyeError

FRAMES_PER_STEP = 8
MAX_STEPS = 375
_NEW_CELL_REWARD = 1.0
_VISITED_CELL_REWARD = -0.2
_PREVIEW_SIZE = 384  # pixels
_OVERVIEW_WIDTH = 576  # pixels
_POSE_TOLERANCE = 2.0  # game units; the maximum correction of a requested pose that overlaps a wall

_EPISODE_STATE = np.dtype(
    [
        ("step_count", "i8"),
        ("theme", "i8"),
        ("wall_contacts", "i8"),  # the number of steps with a nonzero action that ended at a wall
        ("turn", "f8"),  # pixels per frame
        ("forward", "?"),
        ("acting", "?"),  # the last action was nonzero
        ("path", "f4", (MAX_STEPS + 1, 2)),
    ],
    align=True,
)

# Standard deviations of the sampled camera poses, in game units and degrees.
_SCENE_POSITION_STD = 35.0
_VIEW_POSITION_STD = 18.0
_VIEW_HEADING_STD = 16.0
_SCENES_PER_MAZE = 8


class BatchedMazeEnv:
    """A `Simulator` and `ViewSampler` of first-person mazes. One step is 8 frames.

    An action is (turn, forward): the turn rate in pixels per frame, positive to the right, and a value that moves the
    player forward if it is positive. Each seed selects one of `layouts`, or generates a maze with probability
    `generated_share`. If `layouts` is empty, every seed generates a maze.
    """

    steps_per_second = 60 / FRAMES_PER_STEP
    batch_size = 128

    def __init__(self, layouts: tuple[str, ...], generated_share: float = 0.0, max_steps: int = MAX_STEPS) -> None:
        self._mazes = [build_maze_grid(parse_layout(text), index % THEME_COUNT) for index, text in enumerate(layouts)]
        self._generated_share = generated_share
        self.max_steps = max_steps
        generated_shapes = [(rows + 1, columns + 1) for columns, rows in MAZE_SIZES if generated_share or not layouts]
        self._grid_shape = np.max([maze.cells.shape for maze in self._mazes] + generated_shapes, 0)
        self._atlas = get_atlas()
        self.allocate(0)

    def _sample_maze(self, rng: np.random.Generator) -> Maze:
        if self._mazes and not (self._generated_share and rng.random() < self._generated_share):
            return self._mazes[rng.integers(len(self._mazes))]
        size_index = int(rng.integers(len(MAZE_SIZES)))
        return build_maze_grid(generate_layout(rng, *MAZE_SIZES[size_index]), size_index, is_connected=True)

    def allocate(self, env_count: int) -> None:
        self.cells = np.zeros((env_count, *self._grid_shape), CELL)
        self.players = np.zeros(env_count, PLAYER)
        self.episode_states = np.zeros(env_count, _EPISODE_STATE)

    def restart(
        self, env_indices: np.ndarray, rngs: Sequence[np.random.Generator], pose: Sequence[float] | None = None
    ) -> None:
        """Restart `env_indices`, at `pose` (x, y, yaw in degrees) if given. Raises `MindseyeError` if it is invalid."""
        env_indices = validate_env_indices(env_indices, len(self.players))
        mazes = [self._sample_maze(rng) for rng in rngs]
        start_states = [
            _sample_start_state(rng, maze) if pose is None else _create_start_state(pose, maze)
            for rng, maze in zip(rngs, mazes, strict=True)
        ]
        self.cells[env_indices] = stack_cells(mazes, self._grid_shape)
        self.players[env_indices] = np.array(start_states, PLAYER)
        self.episode_states[env_indices] = 0
        self.episode_states["theme"][env_indices] = [maze.theme for maze in mazes]
        _visit_start_cells(self.players, self.cells, self.episode_states, env_indices)

    def reset(self, seeds: np.ndarray) -> None:
        self.allocate(len(seeds))
        source_indices = restart_distinct_seeds(self, seeds)
        self.cells = self.cells[source_indices]
        self.players = self.players[source_indices]
        self.episode_states = self.episode_states[source_indices]

    def step(self, env_indices: np.ndarray, actions: np.ndarray, repeat: int) -> StepResult:
        env_indices = validate_env_indices(env_indices, len(self.players))
        result = StepResult(np.zeros(len(env_indices)), np.zeros(len(env_indices), bool))
        _set_controls_batch(self.episode_states, env_indices, validate_actions(actions, len(env_indices), 2))
        for _ in range(repeat):
            self._move_players(env_indices)
            _accumulate_rewards(self.players, self.cells, self.episode_states, env_indices, self.max_steps, *result)
        return result

    def _move_players(self, env_indices: np.ndarray) -> None:
        _move_player_batch(self.players, self.cells, self.episode_states, env_indices, self.max_steps)

    def render_frames(self, env_indices: np.ndarray, size: int) -> np.ndarray:
        frames = np.empty((len(env_indices), size, size, 3), np.uint8)
        self.render_into(env_indices, frames)
        return frames

    def render_into(self, env_indices: np.ndarray, frames: np.ndarray) -> None:
        env_indices = validate_env_indices(env_indices, len(self.players))
        _render_views(
            self.players, env_indices, self.cells, env_indices, self._atlas, *create_scratch(frames.shape[2]), frames
        )

    def _render_scenes(self, scenes: Scenes, mazes: list[Maze], size: int) -> np.ndarray:
        players, (cells,), maze_indices, _ = scenes
        frames = np.empty((len(players), size, size, 3), np.uint8)
        _render_views(players, np.arange(len(players)), cells, maze_indices, self._atlas, *create_scratch(size), frames)
        return frames

    def render_preview(self, env_index: int) -> np.ndarray:
        episode = self.episode_states[env_index]
        path = episode["path"][: episode["step_count"] + 1]
        overview = render_overview(self.cells[env_index], path, self.players[env_index], _PREVIEW_SIZE, _OVERVIEW_WIDTH)
        return np.hstack([self.render_frames(np.array([env_index]), _PREVIEW_SIZE)[0], overview])

    def get_poses(self, env_indices: np.ndarray) -> np.ndarray:
        return _normalize_poses(self.players[env_indices])

    def compute_timeout_penalty(self, env_indices: np.ndarray) -> np.ndarray:
        # The agent must learn to stop and not rely on the timeout, so the penalty is 0 only after a zero action.
        episodes = self.episode_states
        remaining_steps = self.max_steps - episodes["step_count"][env_indices]
        return _VISITED_CELL_REWARD * remaining_steps * episodes["acting"][env_indices]

    def get_terminated(self) -> np.ndarray:
        return np.zeros(len(self.episode_states), bool)

    def get_outcomes(self) -> dict[str, np.ndarray]:
        visited_counts = self.cells["visited"].sum((1, 2))
        contact_counts = self.episode_states["wall_contacts"]
        return {"cells_visited": visited_counts.astype(float), "wall_contacts": contact_counts.astype(float)}

    def sample_views(
        self,
        rng: np.random.Generator,
        scene_count: int,
        view_count: int,
        size: int,
        view_offsets: np.ndarray | None = None,
    ) -> Views:
        scenes, mazes = self._sample_scenes_and_mazes(rng, scene_count, view_count, view_offsets)
        frames = self._render_scenes(scenes, mazes, size)
        return Views(frames.reshape(scene_count, view_count, size, size, 3), scenes.poses)

    def sample_scenes(self, rng: np.random.Generator, scene_count: int, view_count: int) -> Scenes:
        """Return the cameras and geometry that `sample_views` would render."""
        return self._sample_scenes_and_mazes(rng, scene_count, view_count, None)[0]

    def _sample_scenes_and_mazes(
        self, rng: np.random.Generator, scene_count: int, view_count: int, view_offsets: np.ndarray | None
    ) -> tuple[Scenes, list[Maze]]:
        mazes = [self._sample_maze(rng) for _ in range(-(-scene_count // _SCENES_PER_MAZE))]
        cells = stack_cells(mazes, self._grid_shape)
        maze_indices = np.arange(scene_count) // _SCENES_PER_MAZE
        poses = np.array([_sample_start_state(rng, mazes[maze_index]) for maze_index in maze_indices], PLAYER)
        # Moving with collisions keeps each camera on the same side of every wall as its scene.
        _translate_poses(poses, cells, maze_indices, rng.normal(0, _SCENE_POSITION_STD, (scene_count, 2)))
        if view_offsets is None:
            offsets = np.column_stack(
                [rng.standard_normal((scene_count * view_count, 2)), rng.standard_normal(scene_count * view_count)]
            )
        else:
            offsets = rotate_offsets(view_offsets, np.radians(poses["yaw"][:, None] - 90)).reshape(-1, 3)
        poses = poses.repeat(view_count)
        maze_indices = maze_indices.repeat(view_count)
        _translate_poses(poses, cells, maze_indices, _VIEW_POSITION_STD * offsets[:, :2])
        poses["yaw"] += _VIEW_HEADING_STD * offsets[:, 2]
        return Scenes(poses, (cells,), maze_indices, _normalize_poses(poses).reshape(scene_count, view_count, 3)), mazes


def _normalize_poses(players: np.ndarray) -> np.ndarray:
    """Return (players, 3): x and y in standard deviations of a view's position, and yaw in radians."""
    return np.stack(
        [players["x"] / _VIEW_POSITION_STD, players["y"] / _VIEW_POSITION_STD, np.radians(players["yaw"])], -1
    )


def _sample_start_state(rng: np.random.Generator, maze: Maze) -> tuple[float, ...]:
    row, column = maze.start_cells[rng.integers(len(maze.start_cells))]
    return (column + 0.5) * CELL_SIZE, (row + 0.5) * CELL_SIZE, rng.uniform(-180, 180), 0.0, 0.0


def _create_start_state(pose: Sequence[float], maze: Maze) -> tuple[float, ...]:
    """Return the `PLAYER` fields for `pose`, or raise `MindseyeError` if it is invalid.

    A player that starts inside a wall could leave the maze, so it is moved from the cell's center, with collisions.
    """
    pose_array = np.asarray(pose)
    if pose_array.shape != (3,) or pose_array.dtype.kind not in "iuf" or not np.isfinite(pose_array).all():
        raise MindseyeError(f"pose is {pose!r}; expected three finite numbers: x, y and yaw")
    position = pose_array[:2].astype(float)
    maze_size = CELL_SIZE * (np.array(maze.cells.shape[::-1]) - 1)
    if not ((position > 0) & (position < maze_size)).all():
        raise MindseyeError(
            f"pose {pose!r} is outside the maze; expected 0 < x < {maze_size[0]:.0f} and 0 < y < {maze_size[1]:.0f}"
        )
    cell_center = (position // CELL_SIZE + 0.5) * CELL_SIZE
    player = np.array([(*cell_center, pose_array[2], 0, 0)], PLAYER)
    _translate_poses(player, maze.cells[None], np.zeros(1, np.int64), (position - cell_center)[None])
    final_position = np.round([player["x"][0], player["y"][0]], 9)
    if np.abs(final_position - position).max() > _POSE_TOLERANCE:
        raise MindseyeError(f"pose {pose!r} overlaps a wall; expected a distance of at least {CLEARANCE} units")
    return *final_position, pose_array[2], 0.0, 0.0


@kernel
def _visit_cell(player: Record, cells: np.ndarray, episode: Record) -> bool:
    """Mark the player's cell as visited, and return True on the first visit. Removing its apple gives no reward."""
    cell = cells[to_cell_index(player.y), to_cell_index(player.x)]
    is_first_visit = not cell.visited
    cell.visited = True
    cell.apple = False
    if episode.step_count <= MAX_STEPS:
        episode.path[episode.step_count, 0], episode.path[episode.step_count, 1] = player.x, player.y
    return is_first_visit


@kernel
def _visit_start_cells(
    players: np.ndarray, cells: np.ndarray, episode_states: np.ndarray, env_indices: np.ndarray
) -> None:
    for env_index in env_indices:
        _visit_cell(players[env_index], cells[env_index], episode_states[env_index])


@kernel
def set_controls(episode: Record, action: np.ndarray) -> None:
    """Store `action` in `episode`, with the turn rate clipped and rounded to an integer."""
    episode.turn = round(min(max(action[0], -MAX_TURN), MAX_TURN))
    episode.forward = action[1] > 0
    episode.acting = episode.turn != 0 or episode.forward


@kernel
def move_player(player: Record, cells: np.ndarray, episode: Record) -> None:
    """Simulate the frames of one step."""
    for _ in range(FRAMES_PER_STEP):
        step_player(player, cells, episode.turn, episode.forward)


@kernel
def compute_reward(player: Record, cells: np.ndarray, episode: Record) -> float:
    """Count the step, mark the player's cell as visited, and return the step's reward (equation 2.4)."""
    episode.step_count += 1
    is_first_visit = _visit_cell(player, cells, episode)
    if not episode.acting:
        return 0.0
    episode.wall_contacts += touches_wall(player, cells)
    return _NEW_CELL_REWARD if is_first_visit else _VISITED_CELL_REWARD


@kernel
def _set_controls_batch(episode_states: np.ndarray, env_indices: np.ndarray, actions: np.ndarray) -> None:
    for index, env_index in enumerate(env_indices):
        set_controls(episode_states[env_index], actions[index])


@kernel
def _move_player_batch(
    players: np.ndarray, cells: np.ndarray, episode_states: np.ndarray, env_indices: np.ndarray, max_steps: int
) -> None:
    for env_index in env_indices:
        if episode_states[env_index].step_count < max_steps:
            move_player(players[env_index], cells[env_index], episode_states[env_index])


@kernel
def _accumulate_rewards(
    players: np.ndarray,
    cells: np.ndarray,
    episode_states: np.ndarray,
    env_indices: np.ndarray,
    max_steps: int,
    rewards: np.ndarray,
    done: np.ndarray,
) -> None:
    for index, env_index in enumerate(env_indices):
        if episode_states[env_index].step_count < max_steps:
            rewards[index] += compute_reward(players[env_index], cells[env_index], episode_states[env_index])
        done[index] = episode_states[env_index].step_count >= max_steps


@kernel
def _translate_poses(poses: np.ndarray, cells: np.ndarray, maze_indices: np.ndarray, offsets: np.ndarray) -> None:
    """Move each of `poses` by its row of `offsets`, stopping at the walls of its maze."""
    for index, maze_index in enumerate(maze_indices):
        substep_count = int(max(abs(offsets[index, 0]), abs(offsets[index, 1])) / CLEARANCE) + 1
        for _ in range(substep_count):
            move_with_collisions(
                poses[index], cells[maze_index], offsets[index, 0] / substep_count, offsets[index, 1] / substep_count
            )


@kernel
def _render_views(
    poses: np.ndarray,
    pose_indices: np.ndarray,
    cells: np.ndarray,
    maze_indices: np.ndarray,
    atlas: np.ndarray,
    rays: np.ndarray,
    indices: np.ndarray,
    frames: np.ndarray,
) -> None:
    for index, maze_index in enumerate(maze_indices):
        render_strip(
            poses[pose_indices[index]], cells[maze_index], atlas, 0, frames.shape[2], rays, indices, frames[index]
        )

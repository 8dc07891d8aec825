"""The cell grid that the kernels read: a layout with its materials, wall decals and apples."""

import zlib
from typing import NamedTuple

import numpy as np

from mindseye.envs.maze.layout import Layout
from mindseye.envs.maze.textures import DECAL_COUNT, MATERIAL_SIZE, get_floor_material

CELL_SIZE = 100.0  # game units
_DECAL_PROBABILITY = 0.12  # for each wall face
_APPLE_PROBABILITY = 0.1  # for each cell

CELL = np.dtype(
    [
        ("floor_offset", "i4"),  # the offset of the floor's material in the atlas
        ("wall_materials", "u1", 4),  # the material index of each side's wall; 0 if there is no wall
        ("has_post", "?"),  # a wall touches the cell's southwest corner
        ("apple", "?"),
        ("visited", "?"),
    ],
    align=True,
)


class Maze(NamedTuple):
    """A maze's cell grid, start cells and texture theme."""

    cells: np.ndarray
    """CELL (rows + 1, columns + 1). The last row and column hold only posts."""
    start_cells: np.ndarray
    """(count, 2): the row and column of each valid start cell."""
    theme: int


def build_maze_grid(layout: Layout, theme: int, is_connected: bool = False) -> Maze:
    """Return the grid for `layout`. The decals and apples are seeded by its walls, so they are deterministic."""
    rng = np.random.default_rng(zlib.crc32(layout.get_walled_sides().tobytes()))
    sides = layout.get_walled_sides()
    posts = layout.get_corner_posts()
    in_room = ~(posts[1:, 1:] & posts[1:, :-1] & posts[:-1, 1:] & posts[:-1, :-1])
    floor_materials = get_floor_material(theme, in_room)
    decals = (rng.random(sides.shape) < _DECAL_PROBABILITY) * rng.integers(1, DECAL_COUNT + 1, sides.shape)
    cells = np.zeros(posts.shape, CELL)
    cells["has_post"] = posts
    cells["floor_offset"][:-1, :-1] = floor_materials * MATERIAL_SIZE
    cells["wall_materials"][:-1, :-1] = sides * (floor_materials[..., None] + 1 + decals)
    cells["apple"][:-1, :-1] = rng.random(floor_materials.shape) < _APPLE_PROBABILITY
    start_cells = np.argwhere(np.ones(in_room.shape, bool)) if is_connected else layout.find_largest_region()
    return Maze(cells, start_cells, theme)


def stack_cells(mazes: list[Maze], shape: np.ndarray) -> np.ndarray:
    """Return the grids of `mazes`, each zero-padded to `shape`, as CELL (mazes, rows, columns)."""
    cells = np.zeros((len(mazes), *shape), CELL)
    for grid, maze in zip(cells, mazes, strict=True):
        grid[: maze.cells.shape[0], : maze.cells.shape[1]] = maze.cells
    return cells

"""Procedural mazes: rooms connected by corridors, with dead ends and a few loops."""

import numpy as np

from mindseye.envs.kernels import kernel
from mindseye.envs.maze.layout import SIDE_X, SIDE_Y, Layout

MAZE_SIZES = ((10, 5), (15, 9), (20, 13))  # (columns, rows)
_CELLS_PER_ROOM = 60
_CELLS_PER_LOOP = 40
_ROOM_SIDE_RANGE = (2, 5)  # cells, inclusive
_MAX_ROOM_ATTEMPTS = 100
_NONE = -1


def generate_layout(rng: np.random.Generator, columns: int, rows: int) -> Layout:
    """Return a random connected layout of `columns` x `rows` cells."""
    layout = Layout(np.ones((rows + 1, columns), bool), np.ones((rows, columns + 1), bool))
    region_ids = np.arange(rows * columns).reshape(rows, columns)
    in_room = np.zeros((rows, columns), bool)
    room_count = 0
    for _ in range(_MAX_ROOM_ATTEMPTS):
        room_shape = rng.integers(*_ROOM_SIDE_RANGE, size=2, endpoint=True)
        height, width = np.minimum(room_shape, (rows // 2 + 1, columns // 3))
        row, column = rng.integers((rows - height + 1, columns - width + 1))
        top, right = row + height, column + width
        if not in_room[max(row - 1, 0) : top + 1, max(column - 1, 0) : right + 1].any():
            in_room[row:top, column:right] = True
            region_ids[row:top, column:right] = region_ids[row, column]
            layout.horizontal[row + 1 : top, column:right] = layout.vertical[row:top, column + 1 : right] = False
            room_count += 1
            if room_count * _CELLS_PER_ROOM >= rows * columns:
                break
    edges = np.argwhere(layout.get_walled_sides())
    edges = edges[rng.permutation(len(edges))]  # Far faster than shuffling the rows themselves.
    first_region = int(rng.choice(region_ids.ravel()))
    last_edges, previous_edges, parents = np.zeros((3, len(edges)), np.int64)
    _carve_passages(edges, region_ids, first_region, last_edges, previous_edges, parents, *layout)
    for _ in range(rows * columns // _CELLS_PER_LOOP):
        _remove_wall(*layout, int(rng.integers(rows - 1)), int(rng.integers(columns - 1)), int(rng.integers(2)))
    return layout


@kernel
def _carve_passages(
    edges: np.ndarray,
    region_ids: np.ndarray,
    first_region: int,
    last_edges: np.ndarray,
    previous_edges: np.ndarray,
    parents: np.ndarray,
    horizontal: np.ndarray,
    vertical: np.ndarray,
) -> None:
    """Open a spanning tree by depth-first search, which tries each region's `edges` from the last to the first.

    `edges` is (walls, 3): row, column and side. `region_ids` labels each room and each other cell. The scratch arrays
    `last_edges` and `previous_edges` link each region's untried edges, and `parents` is the search tree.
    """
    rows, columns = region_ids.shape
    for region in range(rows * columns):
        last_edges[region] = parents[region] = _NONE
    for index in range(len(edges)):
        row, column, side = edges[index, 0], edges[index, 1], edges[index, 2]
        if 0 <= row + SIDE_Y[side] < rows and 0 <= column + SIDE_X[side] < columns:
            previous_edges[index] = last_edges[region_ids[row, column]]
            last_edges[region_ids[row, column]] = index
    region = first_region
    while region != _NONE:
        index = last_edges[region]
        if index == _NONE:
            region = parents[region]
            continue
        last_edges[region] = previous_edges[index]
        row, column, side = edges[index, 0], edges[index, 1], edges[index, 2]
        neighbor = region_ids[row + SIDE_Y[side], column + SIDE_X[side]]
        if parents[neighbor] == _NONE and neighbor != first_region:
            _remove_wall(horizontal, vertical, row, column, side)
            parents[neighbor] = region
            region = neighbor


@kernel
def _remove_wall(horizontal: np.ndarray, vertical: np.ndarray, row: int, column: int, side: int) -> None:
    walls = vertical if SIDE_X[side] else horizontal
    walls[row + (SIDE_Y[side] > 0), column + (SIDE_X[side] > 0)] = False

"""A top-down map of a maze with the player's path, for videos and reports."""

import numpy as np
from PIL import Image, ImageDraw

from mindseye.envs.maze.grid import CELL_SIZE

_BACKGROUND_COLOR = "#f7f5ef"
_VISITED_COLOR = "#cfe3f5"
_WALL_COLOR = "#2b2b33"
_PATH_COLOR = "#d9480f"
_APPLE_COLOR = "#74b816"
_MARGIN = 12  # pixels
_SUPERSAMPLING = 2
_SIDE_ENDPOINTS = (((1, 0), (1, 1)), ((0, 1), (1, 1)), ((0, 0), (0, 1)), ((0, 0), (1, 0)))  # in cells


def render_overview(cells: np.ndarray, path: np.ndarray, player: np.void, height: int, width: int) -> np.ndarray:
    """Return the map as uint8 (height, width, 3). `path` (steps, 2) holds the player's positions, in game units."""
    rows, columns = np.argwhere(cells["has_post"]).max(0)
    scale = _SUPERSAMPLING * min((width - 2 * _MARGIN) / columns, (height - 2 * _MARGIN) / rows)

    def to_pixel(x: float, y: float) -> tuple[float, float]:
        return _SUPERSAMPLING * width / 2 + (x - columns / 2) * scale, _SUPERSAMPLING * height / 2 - (
            y - rows / 2
        ) * scale

    image = Image.new("RGB", (_SUPERSAMPLING * width, _SUPERSAMPLING * height), _BACKGROUND_COLOR)
    canvas = ImageDraw.Draw(image)
    for row, column in np.argwhere(cells["visited"]):
        canvas.rectangle([to_pixel(column, row + 1), to_pixel(column + 1, row)], _VISITED_COLOR)
    for row, column in np.argwhere(cells["apple"]):
        canvas.circle(to_pixel(column + 0.5, row + 0.5), 0.1 * scale, _APPLE_COLOR)
    for row, column, side in np.argwhere(cells["wall_materials"]):
        canvas.line([to_pixel(column + x, row + y) for x, y in _SIDE_ENDPOINTS[side]], _WALL_COLOR, 2 * _SUPERSAMPLING)
    canvas.line([to_pixel(x, y) for x, y in path / CELL_SIZE], _PATH_COLOR, 2 * _SUPERSAMPLING)
    vertex_angles = np.radians(player["yaw"] + np.array([0, 140, -140]))
    x, y = player["x"] / CELL_SIZE, player["y"] / CELL_SIZE
    canvas.polygon([to_pixel(x + 0.3 * np.cos(angle), y + 0.3 * np.sin(angle)) for angle in vertex_angles], _PATH_COLOR)
    return np.asarray(image.reduce(_SUPERSAMPLING))

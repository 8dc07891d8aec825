"""DeepMind Lab's player physics. Lengths are in game units, and yaw is in degrees counterclockwise from +x."""

import math

import numpy as np

from mindseye.envs.kernels import Record, kernel
from mindseye.envs.maze.grid import CELL_SIZE

DEGREES_PER_PIXEL = 0.1056
CLEARANCE = 16.125  # units; the minimum distance from the player's center to a wall
MAX_TURN = 512  # pixels per frame

_CONTACT_DISTANCE = 1.0  # units
_FRAME_SECONDS = 0.016
_MAX_SPEED = 320.0  # units/s
_ACCELERATION = 3200.0  # units/s^2
_FRICTION = 6.0  # 1/s
_STOP_SPEED = 100.0  # units/s; friction is computed from at least this speed

PLAYER = np.dtype([("x", "f8"), ("y", "f8"), ("yaw", "f8"), ("vx", "f8"), ("vy", "f8")])


@kernel
def to_cell_index(position: float) -> int:
    """Return the grid row or column that contains the coordinate `position`."""
    return int(position * (1 / CELL_SIZE))


@kernel
def step_player(player: Record, cells: np.ndarray, turn: float, forward: bool) -> None:
    """Simulate one frame. `turn` is in pixels, positive to the right."""
    player.yaw -= DEGREES_PER_PIXEL * turn
    speed = math.sqrt(player.vx**2 + player.vy**2)
    friction_factor = max(speed - _FRICTION * _FRAME_SECONDS * max(speed, _STOP_SPEED), 0.0) / max(speed, 1e-9)
    vx, vy = player.vx * friction_factor, player.vy * friction_factor
    if forward:
        cos, sin = math.cos(math.radians(player.yaw)), math.sin(math.radians(player.yaw))
        speed_increment = min(max(_MAX_SPEED - (vx * cos + vy * sin), 0.0), _ACCELERATION * _FRAME_SECONDS)
        vx, vy = vx + speed_increment * cos, vy + speed_increment * sin
    blocked_x, blocked_y = move_with_collisions(player, cells, vx * _FRAME_SECONDS, vy * _FRAME_SECONDS)
    player.vx = 0.0 if blocked_x else math.floor(vx + 0.5)
    player.vy = 0.0 if blocked_y else math.floor(vy + 0.5)


@kernel
def move_with_collisions(player: Record, cells: np.ndarray, dx: float, dy: float) -> tuple[bool, bool]:
    """Move by (`dx`, `dy`), each less than `CLEARANCE`, stopping at walls. Return whether each axis was blocked."""
    player.x, blocked_x = _move_along_axis(cells, player.x, player.y, dx, 0)
    player.y, blocked_y = _move_along_axis(cells.T, player.y, player.x, dy, 1)
    return blocked_x, blocked_y


@kernel
def touches_wall(player: Record, cells: np.ndarray) -> bool:
    """Return True if a wall is within `_CONTACT_DISTANCE` of the player's bounding box along either axis."""
    for displacement in (-_CONTACT_DISTANCE, _CONTACT_DISTANCE):
        if (
            _move_along_axis(cells, player.x, player.y, displacement, 0)[1]
            or _move_along_axis(cells.T, player.y, player.x, displacement, 1)[1]
        ):
            return True
    return False


@kernel
def _move_along_axis(
    cells: np.ndarray, position: float, cross_position: float, displacement: float, axis: int
) -> tuple[float, bool]:
    """Return the position after moving by `displacement` along `axis`, and whether a wall blocked the move.

    `cells` is indexed by (perpendicular axis, `axis`).
    """
    cross_index = to_cell_index(cross_position)
    cell = to_cell_index(position)
    grid_line = cell + (displacement > 0)
    contact_position = grid_line * CELL_SIZE - math.copysign(CLEARANCE, displacement)
    if (
        displacement == 0
        or (position + displacement - contact_position) * displacement <= 0
        or (position - contact_position) * displacement > 0
    ):
        return position + displacement, False
    offset = cross_position - cross_index * CELL_SIZE
    # The player is a box, so it also collides with the end of a wall in an adjacent row or column.
    if (
        cells[cross_index, cell].wall_materials[axis + 2 * (displacement < 0)]
        or (offset < CLEARANCE and cells[cross_index, grid_line].has_post)
        or (offset > CELL_SIZE - CLEARANCE and cells[cross_index + 1, grid_line].has_post)
    ):
        return contact_position, True
    return position + displacement, False

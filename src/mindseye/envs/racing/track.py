"""Track generation, identical to CarRacing-v3's for each seed, and the search for tiles near a point.

Lengths are in world units. Headings follow Box2D: radians counterclockwise, with 0 facing +y.
"""

import math

import numpy as np

from mindseye.envs.kernels import Record, kernel

FIELD_EDGE = 2000 / 6
TILE_LENGTH = 21 / 6
ROAD_HALF_WIDTH = 40 / 6
CURB_WIDTH = 8 / 6
MAX_TILES = 512  # tracks have 292 +- 21

_CHECKPOINT_COUNT = 12
_TRACK_RADIUS = 900 / 6
_MAX_TURN = 0.31  # radians per tile
_MAX_WAYPOINTS = 2500
_LAP_COUNT = 5
_CURB_MIN_TILES = 4  # This many consecutive sharp turns get curbs.
_START_BEARING = 2 * math.pi * -0.5 / _CHECKPOINT_COUNT

TILE = np.dtype(
    [
        # The center of the tile's front edge. Its back edge is the previous tile's front edge.
        ("x", "f8"),
        ("y", "f8"),
        ("heading", "f8"),
        ("right_x", "f8"),
        ("right_y", "f8"),
        ("curb_side", "i1"),  # +1 right, -1 left, 0 none
        ("visited", "?"),  # by a wheel, which gives a reward
        ("touched", "?"),  # by any part of the car, which only changes its color
    ],
    align=True,
)
_WAYPOINT = np.dtype([("bearing", "f8"), ("heading", "f8"), ("x", "f8"), ("y", "f8")])


def build_track(rng: np.random.Generator, tiles: np.ndarray) -> int:
    """Write a track into the start of `tiles`, and return its tile count. Consumes `rng` exactly as Gymnasium does."""
    path = np.empty(_MAX_WAYPOINTS, _WAYPOINT)
    while True:
        if tile_count := _try_build_track(rng.random((_CHECKPOINT_COUNT, 2)), path, tiles):
            return tile_count


def compute_bearings(tiles: np.ndarray) -> np.ndarray:
    """Return Gymnasium's first column of a track: the bearing from the origin of the point before each tile."""
    points = tiles["x"] + 1j * tiles["y"]
    # A tile's heading is the mean of the directions in which the path enters and exits it.
    first_step = -np.exp(2j * tiles["heading"][0]) * TILE_LENGTH**2 / (points[1] - points[0])
    wrap_offset = 2 * math.pi / _CHECKPOINT_COUNT  # Bearings are negative after the last checkpoint.
    return (np.angle(np.append(points[0] - first_step, points[:-1])) + wrap_offset) % (2 * math.pi) - wrap_offset


@kernel
def _try_build_track(samples: np.ndarray, path: np.ndarray, tiles: np.ndarray) -> int:
    """Write the last full lap of a path through random checkpoints into `tiles`.

    Return the tile count, or 0 if the lap does not close. `samples` (checkpoints, 2) is uniform in [0, 1).
    """
    start = end = 0
    for i in range(_trace_path(samples, path) - 1, 0, -1):
        if path[i].bearing > _START_BEARING >= path[i - 1].bearing:
            if end:
                start = i
                break
            end = i
    tile_count = end - 1 - start
    if start == 0:
        return 0
    first = path[start]
    last = path[end - 2]
    gap_x, gap_y = math.cos(first.heading) * (first.x - last.x), math.sin(first.heading) * (first.y - last.y)
    if math.sqrt(gap_x**2 + gap_y**2) > TILE_LENGTH:
        return 0
    if tile_count > len(tiles):
        raise ValueError("the track's tile count exceeds len(tiles)")
    for i in range(tile_count):
        tile = tiles[i]
        point = path[start + i]
        tile.x = point.x
        tile.y = point.y
        tile.heading = point.heading
        tile.right_x, tile.right_y = math.cos(point.heading), math.sin(point.heading)
        tile.curb_side = 0
        tile.visited = False
        tile.touched = False
    _add_curbs(tiles[:tile_count])
    return tile_count


@kernel
def _compute_checkpoint(samples: np.ndarray, index: int) -> tuple[float, float, float]:
    """Return the bearing, x and y of the checkpoint `index`."""
    bearing = 2 * math.pi * index / _CHECKPOINT_COUNT
    radius = 1.5 * _TRACK_RADIUS
    if 0 < index < _CHECKPOINT_COUNT - 1:
        bearing += 2 * math.pi / _CHECKPOINT_COUNT * samples[index, 0]
        radius = _TRACK_RADIUS / 3 + (_TRACK_RADIUS - _TRACK_RADIUS / 3) * samples[index, 1]
    return bearing, radius * math.cos(bearing), radius * math.sin(bearing)


@kernel
def _trace_path(samples: np.ndarray, path: np.ndarray) -> int:
    """Fill `path` by steering through the checkpoints for `_LAP_COUNT` laps, and return the number of waypoints."""
    x = 1.5 * _TRACK_RADIUS
    y = 0.0
    heading = 0.0
    target_index = lap_count = 0
    target_bearing, target_x, target_y = _compute_checkpoint(samples, target_index)
    below_axis = False
    for step in range(_MAX_WAYPOINTS):
        bearing = math.atan2(y, x)
        if below_axis and bearing > 0:
            lap_count += 1
            below_axis = False
        if bearing < 0:
            bearing = bearing + 2 * math.pi
            below_axis = True
        while bearing > target_bearing:
            target_index = (target_index + 1) % _CHECKPOINT_COUNT
            target_bearing, target_x, target_y = _compute_checkpoint(samples, target_index)
            if target_index == 0:
                bearing -= 2 * math.pi

        right_x, right_y = math.cos(heading), math.sin(heading)
        lateral_error = (right_x * (target_x - x) + right_y * (target_y - y)) * 6.0
        while heading - bearing > 1.5 * math.pi:
            heading -= 2 * math.pi
        while heading - bearing < -1.5 * math.pi:
            heading += 2 * math.pi
        previous_heading = heading
        if abs(lateral_error) > 0.3:
            heading -= max(-_MAX_TURN, min(_MAX_TURN, 0.001 * lateral_error))
        x, y = x - right_y * TILE_LENGTH, y + right_x * TILE_LENGTH
        point = path[step]
        point.bearing = bearing
        point.heading = 0.5 * previous_heading + 0.5 * heading
        point.x = x
        point.y = y
        if lap_count == _LAP_COUNT:
            return step + 1
    return _MAX_WAYPOINTS


@kernel
def _add_curbs(tiles: np.ndarray) -> None:
    for i in range(len(tiles)):
        net_left_turns = 0
        for lag in range(_CURB_MIN_TILES):
            turn = tiles[i - lag].heading - tiles[i - lag - 1].heading
            if abs(turn) > 0.2 * _MAX_TURN:
                net_left_turns += 1 if turn > 0 else -1
        tiles[i].curb_side = abs(net_left_turns) == _CURB_MIN_TILES
    # In place and in this order, so that flags that wrap around index 0 propagate twice, as in Gymnasium.
    for i in range(len(tiles)):
        for lag in range(_CURB_MIN_TILES):
            tiles[i - lag].curb_side |= tiles[i].curb_side
    for i in range(len(tiles)):
        tiles[i].curb_side *= int(np.sign(tiles[i - 1].heading - tiles[i].heading))


@kernel
def find_next_near_tile(tiles: np.ndarray, index: int, x: float, y: float, radius: float) -> int:
    """Return the first tile index from `index` on that may be within `radius` of (x, y), or `len(tiles)`."""
    while index < len(tiles):
        # Tile 0 closes the loop, so it is longer than `TILE_LENGTH`.
        max_distance = radius + ROAD_HALF_WIDTH + (4 * TILE_LENGTH if index == 0 else 0.6 * TILE_LENGTH)
        excess_distance = math.sqrt((tiles[index].x - x) ** 2 + (tiles[index].y - y) ** 2) - max_distance
        if excess_distance <= 0:
            return index
        # Each tile is at most `TILE_LENGTH` closer than the previous one.
        index += 1 + int(excess_distance * (1 / TILE_LENGTH))
    return len(tiles)


@kernel
def get_edge_point(tile: Record, offset: float) -> tuple[float, float]:
    """Return the point `offset` to the right of the center of the tile's front edge."""
    return tile.x + offset * tile.right_x, tile.y + offset * tile.right_y

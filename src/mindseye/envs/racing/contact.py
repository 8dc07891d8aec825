"""Contact detection between the car and the track's tiles."""

import math

import numpy as np

from mindseye.envs.kernels import Record, kernel
from mindseye.envs.racing.car import WHEEL_COUNT, WHEEL_HALF_WIDTH, WHEEL_RADIUS, get_hull_origin
from mindseye.envs.racing.track import ROAD_HALF_WIDTH, find_next_near_tile, get_edge_point

# Lengths are in world units.
_CONTACT_MARGIN = 0.02  # Box2D reports contact between shapes within this distance.
_CAR_BOUNDING_RADIUS = 3.3  # Also bounds the wheels at the reset, before the joints correct their positions.
_HULL_HALF_WIDTH = 1.2
_HULL_HALF_LENGTH = 2.5
_HULL_BOX_CENTER_Y = 0.1

Point = tuple[float, float]


@kernel
def update_tile_contacts(car: Record, tiles: np.ndarray) -> int:
    """Update `car.on_road` and the tiles' `visited` and `touched` flags. Return the number of newly visited tiles."""
    x, y = get_hull_origin(car)
    hull_right_axis = math.cos(car.heading), math.sin(car.heading)
    hull_center = x - _HULL_BOX_CENTER_Y * hull_right_axis[1], y + _HULL_BOX_CENTER_Y * hull_right_axis[0]
    wheel_right_axes = (
        _compute_wheel_right_axis(car, 0),
        _compute_wheel_right_axis(car, 1),
        _compute_wheel_right_axis(car, 2),
        _compute_wheel_right_axis(car, 3),
    )
    for wheel in range(WHEEL_COUNT):
        car.on_road[wheel] = False
    new_tile_count = 0
    index = find_next_near_tile(tiles, 0, x, y, _CAR_BOUNDING_RADIUS)
    while index < len(tiles):
        tile = tiles[index]
        previous = tiles[index - 1]
        corners = (
            get_edge_point(tile, ROAD_HALF_WIDTH),
            get_edge_point(tile, -ROAD_HALF_WIDTH),
            get_edge_point(previous, -ROAD_HALF_WIDTH),
            get_edge_point(previous, ROAD_HALF_WIDTH),
        )
        for wheel in range(WHEEL_COUNT):
            if tile.visited and car.on_road[wheel]:
                continue
            center = car.wheel_x[wheel], car.wheel_y[wheel]
            if _overlaps_box(corners, center, wheel_right_axes[wheel], WHEEL_HALF_WIDTH, WHEEL_RADIUS):
                new_tile_count += not tile.visited
                car.on_road[wheel] = tile.visited = tile.touched = True
        if not tile.touched:
            tile.touched = _overlaps_box(corners, hull_center, hull_right_axis, _HULL_HALF_WIDTH, _HULL_HALF_LENGTH)
        index = find_next_near_tile(tiles, index + 1, x, y, _CAR_BOUNDING_RADIUS)
    return new_tile_count


@kernel
def _compute_wheel_right_axis(car: Record, wheel: int) -> Point:
    return math.cos(car.wheel_heading[wheel]), math.sin(car.wheel_heading[wheel])


@kernel
def _overlaps_box(
    corners: tuple[Point, ...], center: Point, right_axis: Point, half_width: float, half_length: float
) -> bool:
    """Return True if a box overlaps the counterclockwise quadrilateral `corners`, by the separating axis test."""
    min_x = min_y = math.inf
    max_x = max_y = -math.inf
    previous_x, previous_y = _to_box_coordinates(corners[3], center, right_axis)
    for corner in corners:
        x, y = _to_box_coordinates(corner, center, right_axis)
        normal_x, normal_y = y - previous_y, previous_x - x
        separation = -(normal_x * x + normal_y * y) - abs(normal_x) * half_width - abs(normal_y) * half_length
        if separation > 0 and separation * separation > _CONTACT_MARGIN**2 * (
            normal_x * normal_x + normal_y * normal_y
        ):
            return False
        min_x, max_x = min(min_x, x), max(max_x, x)
        min_y, max_y = min(min_y, y), max(max_y, y)
        previous_x, previous_y = x, y
    return max(min_x, -max_x) <= half_width + _CONTACT_MARGIN and max(min_y, -max_y) <= half_length + _CONTACT_MARGIN


@kernel
def _to_box_coordinates(point: Point, center: Point, right_axis: Point) -> Point:
    x, y = point[0] - center[0], point[1] - center[1]
    return x * right_axis[0] + y * right_axis[1], y * right_axis[0] - x * right_axis[1]

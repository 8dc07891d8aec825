"""CarRacing-v3's image above the dashboard, from any pose and at any resolution.

Gymnasium renders a 1000 x 800 window and downsamples it. This module computes each pixel's average directly.
"""

import math
from typing import NamedTuple

import numpy as np

from mindseye.envs.kernels import Record, rendering_kernel
from mindseye.envs.racing.car import AXLE_X, AXLE_Y, FRAME_SECONDS, WHEEL_COUNT, WHEEL_HALF_WIDTH, WHEEL_RADIUS
from mindseye.envs.racing.raster import (
    LOWER_LAYER,
    PADDING_ROWS,
    PLANE_COUNT,
    TINT_PLANE,
    UPPER_LAYER,
    Point,
    add_edge,
    add_quad,
)
from mindseye.envs.racing.track import CURB_WIDTH, FIELD_EDGE, ROAD_HALF_WIDTH, find_next_near_tile, get_edge_point

VIEW = np.dtype(
    [
        ("x", "f8"),
        ("y", "f8"),
        ("heading", "f8"),
        ("frame", "i8"),  # frames since the reset, for the initial zoom
        ("wheel_angle", "f8", WHEEL_COUNT),
        ("wheel_phase", "f8", WHEEL_COUNT),
        ("colors", "f4", (3, 3)),  # RGB of the road, the field and its patches
    ],
    align=True,
)
ZOOM_FRAMES = round(1 / FRAME_SECONDS)

# In pixels of Gymnasium's window
_VIEW_WIDTH = 1000.0
_VIEW_HEIGHT = 700.0
_CAR_ROW = 600.0
_INITIAL_ZOOM = 0.6  # pixels per world unit
_FINAL_ZOOM = 16.2
_OUTLINE_WIDTH = 0.6  # pygame outlines each polygon, which enlarges it.

_f32 = np.float32

# Each color is this much below Gymnasium's, because pygame's scaling rounds down twice.
PYGAME_COLOR_OFFSET = 2
DEFAULT_COLORS = np.array([(100, 100, 100), (100, 202, 100), (100, 228, 100)], _f32)
_ROAD, _FIELD, _PATCHES = range(3)
_CURB_INTENSITY = _f32(253)
_HULL_RED = _f32(202)
_STRIPE_INTENSITY = _f32(75)
_TILE_SHADES = (0.0, 2.0, 5.0)
_LIGHTEST_SHADE = _f32(max(_TILE_SHADES))
_ZERO = _f32(0)
_HALF = _f32(0.5)
_ONE = _f32(1)
_ROUNDING_BIAS = _f32(1.5 * 2**23)  # Adding it rounds a float32 to an integer; CUDA has no np.rint.

_PATCH_SIZE = FIELD_EDGE / 20  # world units
_STRIPE_ARC = 1.2  # radians
_CAR_HALF_WIDTH = 1.8
_CAR_HALF_LENGTH = 2.7
_HULL_RIGHT_SIDE = 0.02 * np.array(
    [
        *[(0, 130), (60, 130), (60, 110), (15.5, 110), (20, 20), (25, 20)],
        *[(50, -10), (50, -40), (20, -90), (50, -90), (50, -120), (0, -120)],
    ]
)


class Camera(NamedTuple):
    """The transform from world coordinates to pixels."""

    x: float
    y: float
    cos: float
    sin: float
    scale_x: float  # pixels per world unit
    scale_y: float
    column: float  # the car's position in the image
    row: float
    outline_width: float  # world units


class Viewport(NamedTuple):
    """The visible rectangle, in world units."""

    x: float  # of its center
    y: float
    half_width: float
    half_height: float
    radius: float  # of a circle that also contains the curbs of any tile that overlaps the rectangle


@rendering_kernel
def render_views(
    views: np.ndarray,
    tracks: np.ndarray,
    tile_counts: np.ndarray,
    track_indices: np.ndarray,
    canvas: np.ndarray,
    frames: np.ndarray,
) -> None:
    """Render `views[i]` of `tracks[track_indices[i]]` into as many of the first rows of `frames[i]` as `canvas` has."""
    for index, track_index in enumerate(track_indices):
        tiles = tracks[track_index, : tile_counts[track_index]]
        frame = frames[index][: len(canvas) - PADDING_ROWS]
        render_strip(views[index], tiles, 0, frame.shape[1], canvas, frame)


@rendering_kernel
def render_strip(
    view: Record, tiles: np.ndarray, first_column: int, width: int, canvas: np.ndarray, frame: np.ndarray
) -> None:
    """Render the columns from `first_column` of an image `width` pixels wide into `frame` (height, columns, 3).

    `canvas` is zeroed scratch space, and is left zeroed.
    """
    height = frame.shape[0]
    zoom_progress = min(view.frame * FRAME_SECONDS, 1.0)
    zoom = _INITIAL_ZOOM * (1 - zoom_progress) + _FINAL_ZOOM * zoom_progress
    cos, sin = math.cos(view.heading), math.sin(view.heading)
    scale_x, scale_y = zoom * width / _VIEW_WIDTH, zoom * height / _VIEW_HEIGHT
    car_column, car_row = width / 2 - first_column, height * _CAR_ROW / _VIEW_HEIGHT
    camera = Camera(view.x, view.y, cos, sin, scale_x, scale_y, car_column, car_row, _OUTLINE_WIDTH / zoom)
    center_offset = (_CAR_ROW - _VIEW_HEIGHT / 2) / zoom
    radius = math.hypot(_VIEW_WIDTH, _VIEW_HEIGHT) / 2 / zoom + CURB_WIDTH
    center_x, center_y = view.x - center_offset * sin, view.y + center_offset * cos
    _rasterize_track(
        camera, Viewport(center_x, center_y, _VIEW_WIDTH / 2 / zoom, _VIEW_HEIGHT / 2 / zoom, radius), tiles, canvas
    )
    # A constant `near_edge` specializes the loop, so that most frames skip the test for the field's edge.
    if max(abs(center_x), abs(center_y)) + radius > FIELD_EDGE:
        _composite_ground(camera, view.colors, True, canvas, frame)
    else:
        _composite_ground(camera, view.colors, False, canvas, frame)
    car_extent = (_CAR_HALF_WIDTH + 2 * camera.outline_width) * scale_x
    if -car_extent < car_column < frame.shape[1] + car_extent:
        _rasterize_car(camera, view, canvas)
        _composite_car(camera, canvas, frame)


@rendering_kernel
def _project_car_point(camera: Camera, right: float, forward: float) -> Point:
    return camera.column + right * camera.scale_x, camera.row - forward * camera.scale_y


@rendering_kernel
def _project_tile_point(camera: Camera, tile: Record, offset: float) -> Point:
    x, y = get_edge_point(tile, offset)
    x, y = x - camera.x, y - camera.y
    return _project_car_point(camera, x * camera.cos + y * camera.sin, y * camera.cos - x * camera.sin)


@rendering_kernel
def _project_front_edge(camera: Camera, viewport: Viewport, tile: Record) -> tuple[float, float, float, float]:
    """Return the left, right, back and front bounds of a tile's front edge, relative to the viewport's center."""
    x, y = tile.x - viewport.x, tile.y - viewport.y
    right = x * camera.cos + y * camera.sin
    ahead = y * camera.cos - x * camera.sin
    half_length = ROAD_HALF_WIDTH + CURB_WIDTH + camera.outline_width
    right_extent = half_length * abs(tile.right_x * camera.cos + tile.right_y * camera.sin)
    ahead_extent = half_length * abs(tile.right_y * camera.cos - tile.right_x * camera.sin)
    return right - right_extent, right + right_extent, ahead - ahead_extent, ahead + ahead_extent


@rendering_kernel
def _find_visible_tile(camera: Camera, viewport: Viewport, tiles: np.ndarray, index: int) -> int:
    """Return the first tile from `index` on whose bounding box overlaps the viewport, or `len(tiles)`."""
    while True:
        index = find_next_near_tile(tiles, index, viewport.x, viewport.y, viewport.radius)
        if index == len(tiles):
            return index
        left, right, back, front = _project_front_edge(camera, viewport, tiles[index])
        previous_left, previous_right, previous_back, previous_front = _project_front_edge(
            camera, viewport, tiles[index - 1]
        )
        gap_x = max(min(left, previous_left), -max(right, previous_right)) - viewport.half_width
        gap_y = max(min(back, previous_back), -max(front, previous_front)) - viewport.half_height
        if max(gap_x, gap_y) < 0:
            return index
        index += 1


@rendering_kernel
def _rasterize_track(camera: Camera, viewport: Viewport, tiles: np.ndarray, canvas: np.ndarray) -> None:
    """Rasterize the road on the lower layer, tinted by each tile's shade, and curbs on the upper, tinted if white."""
    road_half_width = ROAD_HALF_WIDTH + camera.outline_width
    index = _find_visible_tile(camera, viewport, tiles, 0)
    is_contiguous = False
    previous_shade = 0.0
    while index < len(tiles):
        tile = tiles[index]
        previous = tiles[index - 1]
        left, right = (
            _project_tile_point(camera, tile, -road_half_width),
            _project_tile_point(camera, tile, road_half_width),
        )
        back_left, back_right = (
            _project_tile_point(camera, previous, -road_half_width),
            _project_tile_point(camera, previous, road_half_width),
        )
        shade = 0.0 if tile.touched else _TILE_SHADES[index % 3]
        add_edge(canvas, LOWER_LAYER, back_left, left, 1.0, shade)
        add_edge(canvas, LOWER_LAYER, right, back_right, 1.0, shade)
        if not is_contiguous:
            add_edge(canvas, LOWER_LAYER, back_right, back_left, 1.0, shade)
        elif shade != previous_shade:
            add_edge(canvas, LOWER_LAYER, back_right, back_left, 0.0, shade - previous_shade)
        if tile.curb_side:
            curb_center = tile.curb_side * (ROAD_HALF_WIDTH + CURB_WIDTH / 2)
            curb_half_width = CURB_WIDTH / 2 + camera.outline_width
            corners = (
                _project_tile_point(camera, tile, curb_center - curb_half_width),
                _project_tile_point(camera, tile, curb_center + curb_half_width),
                _project_tile_point(camera, previous, curb_center + curb_half_width),
                _project_tile_point(camera, previous, curb_center - curb_half_width),
            )
            add_quad(canvas, UPPER_LAYER, corners, 1.0, 1.0 - index % 2)
        next_index = _find_visible_tile(camera, viewport, tiles, index + 1)
        is_contiguous = next_index == index + 1 and next_index < len(tiles)
        if not is_contiguous:
            add_edge(canvas, LOWER_LAYER, left, right, 1.0, shade)
        index = next_index
        previous_shade = shade


@rendering_kernel
def _clip_to_unit_interval(value: np.float32) -> np.float32:
    return min(max(value, _ZERO), _ONE)


@rendering_kernel
def _compute_distance_to_integer(value: np.float32) -> np.float32:
    return abs(value - ((value + _ROUNDING_BIAS) - _ROUNDING_BIAS))


@rendering_kernel
def _round_to_uint8(value: np.float32) -> np.uint8:
    return np.uint8(np.int32(value + _HALF))


@rendering_kernel
def _get_ground_channel(colors: np.ndarray, channel: int) -> tuple[np.float32, ...]:
    """Return one channel of the road color, the field color, and a patch's difference from the field color."""
    return colors[_ROAD, channel], colors[_FIELD, channel], colors[_PATCHES, channel] - colors[_FIELD, channel]


@rendering_kernel
def _blend_ground(
    channel_values: tuple[np.float32, ...], road: np.float32, grass: np.float32, patch: np.float32
) -> np.float32:
    road_value, field_value, patch_offset = channel_values
    return road * road_value + grass * (field_value + patch * patch_offset)


@rendering_kernel
def _composite_ground(
    camera: Camera, colors: np.ndarray, near_edge: bool, canvas: np.ndarray, frame: np.ndarray
) -> None:
    """Compute the grass analytically, and composite the rasterized road and curbs over it."""
    height, width, _ = frame.shape
    # Positions are in periods of the grass, with the center of a light patch at each integer.
    period = 2 * _PATCH_SIZE
    x_per_column, y_per_column = camera.cos / camera.scale_x / period, camera.sin / camera.scale_x / period
    x_per_row, y_per_row = camera.sin / camera.scale_y / period, -camera.cos / camera.scale_y / period
    x_sharpness = _f32(1 / math.hypot(x_per_column, x_per_row))
    y_sharpness = _f32(1 / math.hypot(y_per_column, y_per_row))
    patch_edge = _f32(0.25 + camera.outline_width / period)
    field_edge = _f32((FIELD_EDGE + camera.outline_width) / period)
    x_peak, y_peak = patch_edge * x_sharpness + _HALF, patch_edge * y_sharpness + _HALF
    shift = _f32(0.25)
    red, green, blue = _get_ground_channel(colors, 0), _get_ground_channel(colors, 1), _get_ground_channel(colors, 2)
    planes = canvas.reshape(-1)
    pixels = frame.reshape(-1)
    for row in range(height):
        column_offset, row_offset = 0.5 - camera.column, row + 0.5 - camera.row
        first_x = _f32(camera.x / period - shift + column_offset * x_per_column + row_offset * x_per_row)
        first_y = _f32(camera.y / period - shift + column_offset * y_per_column + row_offset * y_per_row)
        current_row = planes[row * PLANE_COUNT * width :]
        next_row = planes[(row + 1) * PLANE_COUNT * width :]
        road_plane = current_row[LOWER_LAYER * width :]
        shade_plane = current_row[(LOWER_LAYER + TINT_PLANE) * width :]
        curb_plane = current_row[UPPER_LAYER * width :]
        white_plane = current_row[(UPPER_LAYER + TINT_PLANE) * width :]
        row_pixels = pixels[3 * row * width :]
        for column in range(width):
            x = first_x + _f32(np.int32(column)) * _f32(x_per_column)
            y = first_y + _f32(np.int32(column)) * _f32(y_per_column)
            patch_x = _clip_to_unit_interval(x_peak - _compute_distance_to_integer(x) * x_sharpness)
            patch_y = _clip_to_unit_interval(y_peak - _compute_distance_to_integer(y) * y_sharpness)
            patch = patch_x * patch_y
            curb = min(curb_plane[column], _ONE)
            road = min(road_plane[column], _ONE - curb)
            grass = _ONE - curb - road
            if near_edge:
                edge_distance = min(
                    (field_edge - abs(x + shift)) * x_sharpness, (field_edge - abs(y + shift)) * y_sharpness
                )
                grass *= _clip_to_unit_interval(edge_distance + _HALF)
            shade = min(shade_plane[column], road * _LIGHTEST_SHADE)
            green_blue_offset = shade + min(white_plane[column], curb) * _CURB_INTENSITY
            row_pixels[3 * column] = _round_to_uint8(
                _blend_ground(red, road, grass, patch) + shade + curb * _CURB_INTENSITY
            )
            row_pixels[3 * column + 1] = _round_to_uint8(_blend_ground(green, road, grass, patch) + green_blue_offset)
            row_pixels[3 * column + 2] = _round_to_uint8(_blend_ground(blue, road, grass, patch) + green_blue_offset)
        for i in range(PLANE_COUNT * width):
            next_row[i] += current_row[i]
            current_row[i] = 0
    padding = planes[height * PLANE_COUNT * width :]
    for i in range(len(padding)):
        padding[i] = 0


@rendering_kernel
def _rasterize_car(camera: Camera, view: Record, canvas: np.ndarray) -> None:
    """Rasterize the wheels on the lower layer, tinted by their stripe, and the hull on the upper."""
    for wheel in range(WHEEL_COUNT):
        rotation = math.cos(view.wheel_angle[wheel]), math.sin(view.wheel_angle[wheel])
        add_quad(canvas, LOWER_LAYER, _project_wheel_band(camera, wheel, rotation, 1.0, -1.0), 1.0, 0.0)
        start = view.wheel_phase[wheel]
        end = view.wheel_phase[wheel] + _STRIPE_ARC
        start_hidden = math.sin(start) > 0
        end_hidden = math.sin(end) > 0
        if not (start_hidden and end_hidden):
            start_offset = math.copysign(1.0, math.cos(start)) if start_hidden else math.cos(start)
            end_offset = math.copysign(1.0, math.cos(end)) if end_hidden else math.cos(end)
            add_quad(
                canvas,
                LOWER_LAYER,
                _project_wheel_band(
                    camera, wheel, rotation, max(start_offset, end_offset), min(start_offset, end_offset)
                ),
                0.0,
                1.0,
            )
    for i in range(len(_HULL_RIGHT_SIDE) - 1):
        x, y = _HULL_RIGHT_SIDE[i, 0], _HULL_RIGHT_SIDE[i, 1]
        next_x, next_y = _HULL_RIGHT_SIDE[i + 1, 0], _HULL_RIGHT_SIDE[i + 1, 1]
        x = x + camera.outline_width * (x > 0)
        next_x = next_x + camera.outline_width * (next_x > 0)
        add_edge(
            canvas, UPPER_LAYER, _project_car_point(camera, x, y), _project_car_point(camera, next_x, next_y), 1.0, 0.0
        )
        add_edge(
            canvas,
            UPPER_LAYER,
            _project_car_point(camera, -next_x, next_y),
            _project_car_point(camera, -x, y),
            1.0,
            0.0,
        )


@rendering_kernel
def _project_wheel_band(camera: Camera, wheel: int, rotation: Point, front: float, back: float) -> tuple[Point, ...]:
    """Return the pixel corners of a band across `wheel`. `front` and `back` are in wheel radii."""
    half_width = WHEEL_HALF_WIDTH + camera.outline_width
    front, back = front * WHEEL_RADIUS + camera.outline_width, back * WHEEL_RADIUS - camera.outline_width
    cos, sin = rotation
    x, y = AXLE_X[wheel], AXLE_Y[wheel]
    return (
        _project_car_point(camera, x - half_width * cos - front * sin, y - half_width * sin + front * cos),
        _project_car_point(camera, x + half_width * cos - front * sin, y + half_width * sin + front * cos),
        _project_car_point(camera, x + half_width * cos - back * sin, y + half_width * sin + back * cos),
        _project_car_point(camera, x - half_width * cos - back * sin, y - half_width * sin + back * cos),
    )


@rendering_kernel
def _composite_car(camera: Camera, canvas: np.ndarray, frame: np.ndarray) -> None:
    half_width = _CAR_HALF_WIDTH + 2 * camera.outline_width
    half_length = _CAR_HALF_LENGTH + 2 * camera.outline_width
    left, top = _project_car_point(camera, -half_width, half_length)
    right, bottom = _project_car_point(camera, half_width, -half_length)
    for column in range(max(int(left), 0), min(int(right) + 1, frame.shape[1])):
        wheel = stripe = hull = _ZERO
        for row in range(int(top), int(bottom) + 2):
            wheel += canvas[row, LOWER_LAYER, column]
            stripe += canvas[row, LOWER_LAYER + TINT_PLANE, column]
            hull += canvas[row, UPPER_LAYER, column]
            canvas[row, LOWER_LAYER, column] = canvas[row, LOWER_LAYER + TINT_PLANE, column] = canvas[
                row, UPPER_LAYER, column
            ] = 0
            if row <= bottom:
                ground = max(_ONE - wheel - hull, _ZERO)
                gray = max(min(stripe, _ONE - hull), _ZERO) * _STRIPE_INTENSITY
                frame[row, column, 0] = _round_to_uint8(frame[row, column, 0] * ground + gray + hull * _HULL_RED)
                frame[row, column, 1] = _round_to_uint8(frame[row, column, 1] * ground + gray)
                frame[row, column, 2] = _round_to_uint8(frame[row, column, 2] * ground + gray)

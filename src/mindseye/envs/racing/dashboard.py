"""The dashboard at the bottom of a CarRacing-v3 frame: score, speed, wheel speeds, steering angle and yaw rate."""

import math

import numpy as np

from mindseye.envs.kernels import Record, rendering_kernel
from mindseye.envs.racing.car import FRONT_WHEEL_COUNT, WHEEL_COUNT

# Lengths are in cells of Gymnasium's 40 x 40 layout grid over the window, with y pointing up from the bottom.
_GRID_SIZE = 40.0
_DASHBOARD_HEIGHT = 5
_OUTLINE_WIDTH = 0.02  # pygame also fills a polygon's last row and column.
_MIN_BAR_VALUE = 1e-4

# The x position of each indicator, and its length per unit of the value.
_SPEED_X = 5
_SPEED_SCALE = 0.02
_SPIN_X = 7
_SPIN_SCALE = 0.01
_STEERING_X = 20
_STEERING_SCALE = -10.0
_YAW_RATE_X = 30
_YAW_RATE_SCALE = -0.8

_WHITE = (253.0, 253.0, 253.0)
_BLUE = (0.0, 0.0, 253.0)
_VIOLET = (49.0, 0.0, 253.0)
_GREEN, _RED = (0.0, 253.0, 0.0), (253.0, 0.0, 0.0)

# Digits have seven segments, with the position and size of Gymnasium's font.
_SCORE_CENTER = 2.4
_DIGIT_PITCH = 0.93
_DIGIT_BOTTOM = 1.85
_SEGMENTS = np.array(  # left, bottom, right, top
    [
        (0.08, 1.25, 0.85, 1.5),
        (0.63, 0.75, 0.85, 1.25),
        (0.63, 0.25, 0.85, 0.75),
        (0.08, 0.0, 0.85, 0.25),
        (0.08, 0.25, 0.3, 0.75),
        (0.08, 0.75, 0.3, 1.25),
        (0.2, 0.63, 0.73, 0.87),
    ]
)
_DIGIT_MASKS = (0x3F, 0x06, 0x5B, 0x4F, 0x66, 0x6D, 0x7D, 0x07, 0x7F, 0x6F)  # A bit for each segment.
_MINUS_MASK = 0x40

Color = tuple[float, float, float]


@rendering_kernel
def count_view_rows(height: int) -> int:
    """Return the number of rows above the dashboard in a frame of `height` rows."""
    return height - int(height * _DASHBOARD_HEIGHT / _GRID_SIZE)


@rendering_kernel
def render_dashboard(car: Record, score: float, frame: np.ndarray) -> None:
    """Render the dashboard into the bottom rows of `frame`, uint8 (height, width, 3)."""
    dashboard_pixels = frame[count_view_rows(len(frame)) :].reshape(-1)
    for i in range(len(dashboard_pixels)):
        dashboard_pixels[i] = 0
    _render_vertical_bar(frame, _SPEED_X, _SPEED_SCALE, math.hypot(car.vx, car.vy), _WHITE)
    for wheel in range(WHEEL_COUNT):
        color = _BLUE if wheel < FRONT_WHEEL_COUNT else _VIOLET
        _render_vertical_bar(frame, _SPIN_X + wheel, _SPIN_SCALE, car.spin[wheel], color)
    _render_horizontal_bar(frame, _STEERING_X, _STEERING_SCALE, car.wheel_heading[0] - car.heading, _GREEN)
    _render_horizontal_bar(frame, _YAW_RATE_X, _YAW_RATE_SCALE, car.yaw_rate, _RED)
    digits = int(abs(score) + 0.5)
    for digit_index in range(4):
        segment_mask = _MINUS_MASK if digit_index == 3 and score < 0 else _DIGIT_MASKS[digits % 10]
        digits //= 10
        x = _SCORE_CENTER + (1 - digit_index) * _DIGIT_PITCH
        for segment in range(len(_SEGMENTS)):
            if segment_mask >> segment & 1:
                left, right = x + _SEGMENTS[segment, 0], x + _SEGMENTS[segment, 2]
                bottom, top = _DIGIT_BOTTOM + _SEGMENTS[segment, 1], _DIGIT_BOTTOM + _SEGMENTS[segment, 3]
                _fill_rectangle(frame, left, bottom, right, top, _WHITE)


@rendering_kernel
def _render_vertical_bar(frame: np.ndarray, x: float, scale: float, value: float, color: Color) -> None:
    if abs(value) > _MIN_BAR_VALUE:
        end = 1 + scale * value
        _fill_rectangle(frame, x, min(1.0, end) - _OUTLINE_WIDTH, x + 1, max(1.0, end) + _OUTLINE_WIDTH, color)


@rendering_kernel
def _render_horizontal_bar(frame: np.ndarray, x: float, scale: float, value: float, color: Color) -> None:
    if abs(value) > _MIN_BAR_VALUE:
        end = x + scale * value
        _fill_rectangle(
            frame,
            min(x, end) - _OUTLINE_WIDTH,
            2.0 - _OUTLINE_WIDTH,
            max(x, end) + _OUTLINE_WIDTH,
            4.0 + _OUTLINE_WIDTH,
            color,
        )


@rendering_kernel
def _fill_rectangle(frame: np.ndarray, left: float, bottom: float, right: float, top: float, color: Color) -> None:
    """Add `color` to a rectangle, weighted by pixel coverage. Only bars that extend above the dashboard saturate."""
    height, width, _ = frame.shape
    left, right = max(left, 0.0) * width / _GRID_SIZE, min(right, _GRID_SIZE) * width / _GRID_SIZE
    top_row, bottom_row = height * (1 - min(top, _GRID_SIZE) / _GRID_SIZE), height * (1 - max(bottom, 0.0) / _GRID_SIZE)
    for row in range(int(top_row), min(int(bottom_row) + 1, height)):
        row_coverage = min(row + 1.0, bottom_row) - max(float(row), top_row)
        for column in range(int(left), min(int(right) + 1, width)):
            coverage = row_coverage * (min(column + 1.0, right) - max(float(column), left))
            for channel in range(3):
                index = np.uint64(row), np.uint64(column), np.uint64(channel)
                frame[index] = min(frame[index] + int(coverage * color[channel] + 0.5), 255)

"""Polygon rasterization with exact area coverage, by signed-area accumulation.

An edge adds, to each pixel that it crosses, the change in coverage from the pixel above. A prefix sum down each
column then gives the coverage. The cost is therefore proportional to the perimeter, not the area, and an edge that
two polygons share is rasterized at most once.
"""

import numpy as np

from mindseye.envs.kernels import create_aligned_zeros, rendering_kernel

# A layer has two planes: the coverage of each pixel, and the coverage weighted by the tint.
LOWER_LAYER = 0
UPPER_LAYER = 2
TINT_PLANE = 1
PLANE_COUNT = 4
PADDING_ROWS = 2

Point = tuple[float, float]


def create_canvas(height: int, width: int) -> np.ndarray:
    """Return a zeroed accumulation buffer (rows, planes, columns). Its padding rows are written but never read."""
    return create_aligned_zeros((height + PADDING_ROWS, PLANE_COUNT, width))


@rendering_kernel
def add_edge(canvas: np.ndarray, layer: int, start: Point, end: Point, coverage: float, tint: float) -> None:
    """Accumulate one edge of a clockwise polygon into `layer`, in pixel coordinates with y pointing down.

    `coverage` and `tint` are the weights for the layer's two planes.
    """
    height, width = canvas.shape[0] - PADDING_ROWS, canvas.shape[2]
    if start[0] > end[0]:
        start, end, coverage, tint = end, start, -coverage, -tint
    x = max(start[0], 0.0)
    last_x = min(end[0], float(width))
    if last_x - x < 1e-6 or min(start[1], end[1]) >= height:
        return
    slope = (end[1] - start[1]) / (end[0] - start[0])
    inverse_slope = 1.0 / max(abs(slope), 1e-9)
    y = start[1] + (x - start[0]) * slope
    column = int(x)
    while x < last_x:
        next_x = min(column + 1.0, last_x)
        next_y = y + (next_x - x) * slope
        top, bottom = min(y, next_y), max(y, next_y)
        remaining_width = next_x - x
        if top < 0:
            clipped_width = min(remaining_width, -top * inverse_slope)
            _accumulate_area(canvas, 0, layer, column, clipped_width, coverage, tint)
            remaining_width -= clipped_width
            top = 0.0
            bottom = max(bottom, 0.0)
        row = int(top)
        while row < height:
            segment_bottom = min(row + 1.0, bottom)
            segment_width = remaining_width if segment_bottom == bottom else (segment_bottom - top) * inverse_slope
            next_row_area = segment_width * (0.5 * (top + segment_bottom) - row)
            _accumulate_area(canvas, row, layer, column, segment_width - next_row_area, coverage, tint)
            _accumulate_area(canvas, row + 1, layer, column, next_row_area, coverage, tint)
            if segment_bottom == bottom:
                break
            remaining_width -= segment_width
            top = segment_bottom
            row += 1
        x, y = next_x, next_y
        column += 1


@rendering_kernel
def _accumulate_area(
    canvas: np.ndarray, row: int, layer: int, column: int, area: float, coverage: float, tint: float
) -> None:
    # Unsigned indices avoid Numba's wraparound check for negative indices.
    canvas[np.uint64(row), np.uint64(layer), np.uint64(column)] += np.float32(area * coverage)
    canvas[np.uint64(row), np.uint64(layer + TINT_PLANE), np.uint64(column)] += np.float32(area * tint)


@rendering_kernel
def add_quad(canvas: np.ndarray, layer: int, corners: tuple[Point, ...], coverage: float, tint: float) -> None:
    """Accumulate the four edges of the clockwise quadrilateral `corners`, as `add_edge` does."""
    for i in range(4):
        add_edge(canvas, layer, corners[i], corners[(i + 1) & 3], coverage, tint)

"""The maze's ray caster, which renders a 90-degree field of view from any pose and at any resolution."""

import math

import numpy as np

from mindseye.envs.kernels import Record, rendering_kernel
from mindseye.envs.maze.grid import CELL_SIZE
from mindseye.envs.maze.textures import MATERIAL_SIZE, MIP_LEVEL_COUNT, MIP_LEVEL_SIZE, TEXTURE_SIZE

# Lengths in this module are in cells, and walls are one cell high.
_EYE_HEIGHT = 51.125 / CELL_SIZE
_APPLE_RADIUS = 0.09
_APPLE_HEIGHT = 0.2
_APPLE_COLOR = (130.0, 205.0, 40.0)
_TEXEL_BITS = TEXTURE_SIZE.bit_length() - 1
_MIP_THRESHOLD = 1.4  # The pixel footprint, in blur widths, above which the next mip level is used.
_f32 = np.float32
_i32 = np.int32

# Rows of the scratch arrays, with a value for each image column.
RAY_ROWS = 5
INDEX_ROWS = 3
_RAY_X, _RAY_Y, _DEPTH, _APPLE_DEPTH, _APPLE_HALF_CHORD = range(RAY_ROWS)
_WALL_OFFSET, _TEXEL, _CELL = range(INDEX_ROWS)


def create_scratch(width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `rays` and `indices` buffers that `render_strip` needs for `width` columns."""
    return np.zeros((RAY_ROWS, width), np.float32), np.zeros((INDEX_ROWS, width), np.int32)


@rendering_kernel
def render_strip(
    pose: Record,
    cells: np.ndarray,
    atlas: np.ndarray,
    first_column: int,
    image_width: int,
    rays: np.ndarray,
    indices: np.ndarray,
    frame: np.ndarray,
) -> None:
    """Render the columns from `first_column` of an image `image_width` pixels wide into `frame`."""
    height, width, _ = frame.shape
    x, y = pose.x / CELL_SIZE, pose.y / CELL_SIZE
    cos, sin = math.cos(math.radians(pose.yaw)), math.sin(math.radians(pose.yaw))
    for column in range(width):
        screen_x = (2 * (first_column + column) + 1) / image_width - 1
        _cast_ray(cells, x, y, cos + screen_x * sin, sin - screen_x * cos, column, image_width, rays, indices)
    pixels = frame.reshape(-1)
    for row in range(height):
        screen_y = 1 - (2 * row + 1) / height
        row_pixels = pixels[3 * row * width :]
        if screen_y >= 0:
            _render_row_above_horizon(screen_y, atlas, rays, indices, row_pixels)
        else:
            _render_row_below_horizon(screen_y, 2 / height, x, y, cells, atlas, rays, indices, row_pixels)
    for column in range(width):
        if rays[_APPLE_HALF_CHORD, column] > 0:
            _render_apple(rays[_APPLE_DEPTH, column], rays[_APPLE_HALF_CHORD, column], column, frame)


@rendering_kernel
def _compute_mip_offset(footprint: float) -> int:
    """Return the offset, within a material, of the mip level for a pixel that spans `footprint` cells."""
    level = 0
    for finer_level in range(MIP_LEVEL_COUNT - 1):
        level += footprint * TEXTURE_SIZE > _MIP_THRESHOLD * 2**finer_level
    return level * MIP_LEVEL_SIZE


@rendering_kernel
def _cast_ray(
    cells: np.ndarray,
    x: float,
    y: float,
    ray_x: float,
    ray_y: float,
    column: int,
    image_width: int,
    rays: np.ndarray,
    indices: np.ndarray,
) -> None:
    """Trace one ray through the grid (DDA), and store the hit in `column` of `rays` and `indices`.

    The ray's component along the view direction is 1, so the ray parameter is the depth.
    """
    cell_x, cell_y = int(x), int(y)
    delta_x, delta_y = 1 / max(abs(ray_x), 1e-9), 1 / max(abs(ray_y), 1e-9)
    boundary_x = (cell_x + 1 - x if ray_x > 0 else x - cell_x) * delta_x
    boundary_y = (cell_y + 1 - y if ray_y > 0 else y - cell_y) * delta_y
    step_x, side_x = (1, 0) if ray_x > 0 else (-1, 2)
    step_y, side_y = (1, 1) if ray_y > 0 else (-1, 3)
    apple_depth = apple_half_chord = 0.0
    while True:
        cell = cells[np.uint64(cell_y), np.uint64(cell_x)]
        if cell.apple and apple_half_chord == 0:
            apple_dx = cell_x + 0.5 - x
            apple_dy = cell_y + 0.5 - y
            ray_norm_squared = ray_x**2 + ray_y**2
            apple_depth = (apple_dx * ray_x + apple_dy * ray_y) / ray_norm_squared
            half_chord_squared = _APPLE_RADIUS**2 - (apple_dx * ray_y - apple_dy * ray_x) ** 2 / ray_norm_squared
            if half_chord_squared > 0 and apple_depth > _APPLE_RADIUS:
                apple_half_chord = math.sqrt(half_chord_squared)
        crosses_x = boundary_x < boundary_y
        material = cell.wall_materials[side_x if crosses_x else side_y]
        if material:
            break
        if crosses_x:
            cell_x += step_x
            boundary_x += delta_x
        else:
            cell_y += step_y
            boundary_y += delta_y
    obliquity = delta_x if crosses_x else delta_y
    depth = max(min(boundary_x, boundary_y), 1e-3)
    texture_u = -step_x * (y + depth * ray_y) if crosses_x else step_y * (x + depth * ray_x)
    # On CUDA, `math.floor` returns a float.
    texel_column = int(math.floor(texture_u * TEXTURE_SIZE)) & (TEXTURE_SIZE - 1)  # noqa: RUF046
    mip_offset = _compute_mip_offset(depth * max(obliquity, 1.0) * 2 / image_width)
    rays[_RAY_X, column] = ray_x
    rays[_RAY_Y, column] = ray_y
    rays[_DEPTH, column] = depth
    rays[_APPLE_DEPTH, column] = apple_depth
    rays[_APPLE_HALF_CHORD, column] = apple_half_chord
    indices[_WALL_OFFSET, column] = material * MATERIAL_SIZE + mip_offset + texel_column * TEXTURE_SIZE


@rendering_kernel
def _compute_texel_row(screen_y: float, depth: np.float32) -> np.float32:
    """Return the vertical texture coordinate, in texels from the top, on a wall at `depth`."""
    return _f32((1 - _EYE_HEIGHT) * TEXTURE_SIZE) - _f32(screen_y * TEXTURE_SIZE) * depth


@rendering_kernel
def _store_pixel(row_pixels: np.ndarray, column: int, texel: int) -> None:
    row_pixels[3 * column], row_pixels[3 * column + 1], row_pixels[3 * column + 2] = texel, texel >> 8, texel >> 16


# Each row uses two loops: the first computes the texel indices and is vectorized; the second only fetches the texels.


@rendering_kernel
def _render_row_above_horizon(
    screen_y: float, atlas: np.ndarray, rays: np.ndarray, indices: np.ndarray, row_pixels: np.ndarray
) -> None:
    depths = rays[_DEPTH]
    wall_offsets = indices[_WALL_OFFSET]
    texels = indices[_TEXEL]
    for column in range(len(depths)):
        texel_row = _compute_texel_row(screen_y, depths[column])
        texels[column] = (wall_offsets[column] + _i32(texel_row)) * (texel_row >= 0)  # Texel 0 is sky.
    for column in range(len(depths)):
        _store_pixel(row_pixels, column, atlas[np.uint32(texels[column])])


@rendering_kernel
def _render_row_below_horizon(
    screen_y: float,
    row_height: float,
    x: float,
    y: float,
    cells: np.ndarray,
    atlas: np.ndarray,
    rays: np.ndarray,
    indices: np.ndarray,
    row_pixels: np.ndarray,
) -> None:
    depths = rays[_DEPTH]
    rays_x = rays[_RAY_X]
    rays_y = rays[_RAY_Y]
    wall_offsets = indices[_WALL_OFFSET]
    texels = indices[_TEXEL]
    floor_cells = indices[_CELL]
    distance = _EYE_HEIGHT / -screen_y
    mip_offset = _compute_mip_offset(distance / -screen_y * row_height)
    distance_texels = _f32(distance * TEXTURE_SIZE)
    camera_x = _f32(x * TEXTURE_SIZE)
    camera_y = _f32(y * TEXTURE_SIZE)
    column_count = cells.shape[1]
    flat_cells = cells.reshape(-1)
    empty_cell_index = len(flat_cells) - 1  # The last cell has only a post, so its floor offset is 0.
    for column in range(len(depths)):
        texel_row = _compute_texel_row(screen_y, depths[column])
        floor_x = _i32(camera_x + distance_texels * rays_x[column])
        floor_y = _i32(camera_y + distance_texels * rays_y[column])
        wall_texel = _i32(wall_offsets[column] + _i32(texel_row))
        floor_texel = _i32(mip_offset + (floor_x & (TEXTURE_SIZE - 1)) * TEXTURE_SIZE + (floor_y & (TEXTURE_SIZE - 1)))
        floor_cell_index = _i32((floor_y >> _TEXEL_BITS) * column_count + (floor_x >> _TEXEL_BITS))
        texels[column] = wall_texel if texel_row < _f32(TEXTURE_SIZE) else floor_texel
        floor_cells[column] = _i32(empty_cell_index) if texel_row < _f32(TEXTURE_SIZE) else floor_cell_index
    for column in range(len(depths)):
        floor_offset = flat_cells[np.uint32(floor_cells[column])].floor_offset
        _store_pixel(row_pixels, column, atlas[np.uint32(floor_offset + texels[column])])


@rendering_kernel
def _render_apple(depth: float, half_chord: float, column: int, frame: np.ndarray) -> None:
    """Render one column of a sphere that is lit from above, with antialiased ends."""
    height = frame.shape[0]
    center_row = height / 2 * (1 + (_EYE_HEIGHT - _APPLE_HEIGHT) / depth)
    half_height = height / 2 * half_chord / depth
    for row in range(max(int(center_row - half_height), 0), min(int(center_row + half_height) + 1, height)):
        coverage = min(row + 1, center_row + half_height) - max(row, center_row - half_height)
        elevation = min(max((center_row - row - 0.5) / half_height, -1.0), 1.0)
        brightness = 0.7 + (0.25 + 0.25 * elevation) * half_chord / _APPLE_RADIUS
        for channel in range(3):
            background = frame[row, column, channel]
            frame[row, column, channel] = int(background + coverage * (brightness * _APPLE_COLOR[channel] - background))

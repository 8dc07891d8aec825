"""The mazes' procedural textures, each with several mip levels."""

from functools import cache

import numpy as np

TEXTURE_SIZE = 64  # texels per cell side
MIP_LEVEL_COUNT = 6  # level k is averaged over 2**k texels
MIP_LEVEL_SIZE = TEXTURE_SIZE**2
MATERIAL_SIZE = MIP_LEVEL_COUNT * MIP_LEVEL_SIZE
THEME_COUNT = 3
DECAL_COUNT = 4

_SKY_COLOR = (150, 224, 255)
# For each theme, the (wall, floor) colors of its two zones: corridors, then rooms.
_THEME_COLORS = (
    (((85, 120, 75), (211, 146, 27)), ((150, 38, 34), (214, 176, 84))),
    (((190, 141, 9), (52, 118, 174)), ((58, 88, 160), (190, 196, 186))),
    (((152, 82, 0), (23, 92, 50)), ((150, 148, 156), (84, 134, 146))),
)
_MATERIALS_PER_ZONE = 2 + DECAL_COUNT  # a floor, a plain wall, and the wall with each decal

# Texture coordinates in [0, 1]: horizontal, and vertical from the top.
_U, _V = (np.mgrid[:TEXTURE_SIZE, :TEXTURE_SIZE] + 0.5) / TEXTURE_SIZE


def get_floor_material(theme: int, in_room: np.ndarray) -> np.ndarray:
    """Return the floor's material index. Material 0 is the sky, and each zone has a floor, a wall, then its decals."""
    return 1 + (2 * theme + in_room) * _MATERIALS_PER_ZONE


def _create_brick_texture(rng: np.random.Generator, column_count: int, row_count: int) -> np.ndarray:
    row = (_V * row_count).astype(int)
    brick_u = _U * column_count + 0.5 * (row % 2)
    mortar = (brick_u % 1 < column_count / TEXTURE_SIZE) | (_V * row_count % 1 < row_count / TEXTURE_SIZE)
    return np.where(
        mortar, 0.72, rng.uniform(0.88, 1.16, (column_count, row_count))[brick_u.astype(int) % column_count, row]
    )


def _create_porthole_texture(count: int) -> np.ndarray:
    radius = np.hypot(_U * count % 1 - 0.5, _V * count % 1 - 0.5)
    return np.select([radius < 0.26, radius < 0.33], [0.66, 1.25], 1.05)


def _create_pebble_texture(rng: np.random.Generator, count: int) -> np.ndarray:
    u, v = (np.abs(axis[..., None] - rng.random(count)) for axis in (_U, _V))
    distances = np.hypot(np.minimum(u, 1 - u), np.minimum(v, 1 - v))
    nearest, second_nearest = np.moveaxis(np.sort(distances)[..., :2], -1, 0)
    return np.where(second_nearest - nearest < 0.015, 0.85, rng.uniform(0.92, 1.14, count)[distances.argmin(-1)])


def _apply_decal(wall: np.ndarray, decal_index: int) -> np.ndarray:
    half_size = (0.16, 0.22, 0.29, 0.35)[decal_index]
    x, y = (_U - 0.5) / half_size, (_V - 0.48) / half_size
    pattern_masks = (
        np.hypot(x, y) < 0.55,
        np.abs(np.abs(x) - np.abs(y)) < 0.2,
        np.abs(x) < 0.5 * y + 0.3,
        np.sin(7 * x) > 2 * y,
    )
    pattern_color = ((200, 60, 50), (40, 40, 50), (30, 130, 90), (60, 90, 190))[decal_index]
    center_distance = np.maximum(np.abs(x), np.abs(y))[..., None]
    return np.select(
        [center_distance > 1, center_distance > 0.86, pattern_masks[decal_index][..., None]],
        [wall, 110, pattern_color],
        225,
    )


def _create_blur_matrix(width: int, wraps: bool) -> np.ndarray:
    """Return the matrix of a 1-D triangle filter with radius `width`, with periodic boundaries if `wraps`."""
    distance = np.abs(np.subtract.outer(np.arange(TEXTURE_SIZE), np.arange(TEXTURE_SIZE)))
    weights = np.maximum(1 - (np.minimum(distance, TEXTURE_SIZE - distance) if wraps else distance) / width, 0)
    return weights / weights.sum(1, keepdims=True)


@cache
def get_atlas() -> np.ndarray:
    """Return all texels as int32 0x00BBGGRR, flattened from (material, mip level, u, v).

    Every mip level keeps the full resolution, so nearest-texel sampling is as smooth as interpolation.
    """
    rng = np.random.default_rng(0)
    walls = _create_brick_texture(rng, 4, 8), _create_brick_texture(rng, 6, 4), _create_porthole_texture(2)
    floors = _create_pebble_texture(rng, 60), _create_pebble_texture(rng, 14), _create_pebble_texture(rng, 120)
    materials = [(np.broadcast_to(_SKY_COLOR, (TEXTURE_SIZE, TEXTURE_SIZE, 3)), True)]
    for theme, zones in enumerate(_THEME_COLORS):
        for wall_color, floor_color in zones:
            wall = np.where(_V > 0.95, 0.6, walls[theme])[..., None] * wall_color
            materials += [(floors[theme][..., None] * floor_color, True), (wall, False)]
            materials += [(_apply_decal(wall, decal_index), False) for decal_index in range(DECAL_COUNT)]
    blur_matrices = [
        (_create_blur_matrix(2**level, True), _create_blur_matrix(2**level, False)) for level in range(MIP_LEVEL_COUNT)
    ]
    blurred = [
        [
            periodic_blur @ np.moveaxis(image, -1, 0) @ (periodic_blur if wraps else clamped_blur).T
            for periodic_blur, clamped_blur in blur_matrices
        ]
        for image, wraps in materials
    ]
    red, green, blue = np.moveaxis(np.clip(blurred, 0, 255).round().astype(np.int32), 2, 0)
    return (red | green << 8 | blue << 16).ravel()

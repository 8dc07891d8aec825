"""Grayscale conversion, with the same result as Gymnasium's `GrayscaleObservation`."""

import numpy as np

from mindseye.envs.kernels import kernel

_RED_WEIGHT = 0.2125
_GREEN_WEIGHT = 0.7154
_BLUE_WEIGHT = 0.0721


@kernel
def compute_luma(red: int, green: int, blue: int) -> np.uint8:
    """Return one pixel's gray level. It is truncated, so equality with Gymnasium requires strict float64."""
    return np.uint8(np.int32(red * _RED_WEIGHT + green * _GREEN_WEIGHT + blue * _BLUE_WEIGHT))


@kernel
def convert_to_grayscale(rgb_frames: np.ndarray, gray_frames: np.ndarray) -> None:
    """Convert `rgb_frames` (count, height, width, 3) into `gray_frames` (count, height, width), both contiguous."""
    channels = rgb_frames.reshape(-1)
    pixels = gray_frames.reshape(-1)
    for index in range(len(pixels)):
        pixels[index] = compute_luma(channels[3 * index], channels[3 * index + 1], channels[3 * index + 2])

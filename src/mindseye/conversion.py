"""Validating and converting the public API's arguments, which may be arrays, tensors, lists or NumPy scalars.

Each `convert_` function raises a `MindseyeError` that names the parameter `name` if `value` is invalid.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np

from mindseye.errors import MindseyeError


def format_value(value: Any) -> str:
    """Return the start of `value`'s repr on one line, for an error message."""
    return " ".join(repr(value).split())[:60]


def convert_array(name: str, value: Any) -> np.ndarray:
    """Return `value` as a numeric array."""
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except ValueError, TypeError, RuntimeError:
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise MindseyeError(f"{name} is {type(value).__name__} {format_value(value)}; expected numbers")
    return array


def _check_shape(name: str, array: np.ndarray, shape: tuple[int | str, ...]) -> None:
    is_valid = array.ndim == len(shape) and all(
        size == expected_size if isinstance(expected_size, int) else size > 0
        for size, expected_size in zip(array.shape, shape, strict=True)
    )
    if not is_valid:
        raise MindseyeError(f"{name} has shape {array.shape}; expected {shape}".replace("'", ""))


def convert_floats(name: str, value: Any, shape: tuple[int | str, ...]) -> np.ndarray:
    """Return a new, finite float64 array. A string in `shape` names an axis of any size above 0."""
    array = convert_array(name, value)
    _check_shape(name, array, shape)
    if not np.isfinite(array).all():
        raise MindseyeError(f"{name} contains NaN or infinity; expected finite numbers")
    return np.array(array, np.float64)


def convert_pixels(name: str, value: Any, shape: tuple[int | str, ...]) -> np.ndarray:
    """Return a uint8 array. Other integer types are accepted if all values are from 0 to 255."""
    array = convert_array(name, value)
    _check_shape(name, array, shape)
    if array.dtype != np.uint8 and (array.dtype.kind not in "iu" or array.min() < 0 or array.max() > 255):
        raise MindseyeError(
            f"{name} is {array.dtype} from {array.min()} to {array.max()}; expected uint8 pixels of shape {array.shape}"
        )
    return array.astype(np.uint8, copy=False)


def convert_integer(name: str, value: Any, low: int, high: int) -> int:
    """Return `value`, which may be a float with no fractional part, as an int from `low` to `high`."""
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if type(number) not in (int, float) or not low <= number <= high or number % 1:
        raise MindseyeError(f"{name} is {format_value(value)}; expected an integer from {low} to {high}")
    return int(number)


def convert_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise MindseyeError(f"{name} is of type {type(value).__name__}; expected a path")
    return Path(value)

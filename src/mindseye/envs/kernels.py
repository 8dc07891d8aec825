"""Numba decorators for the simulators' kernels."""

import math
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np

Record = Any
"""One element of a structured array. Inside a kernel, its fields are attributes."""

_CACHE_LINE_FLOATS = 16
_SOURCE_CHECKSUM = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))))


def compile_cached[Function: Callable[..., Any]](function: Function, jit: Any, **options: Any) -> Function:
    """Apply the Numba decorator `jit`, with a disk cache if a cache directory is writable."""
    # Numba invalidates its cache only when the function's own file changes. The suffix also covers its callees.
    function.__qualname__ += f"_{_SOURCE_CHECKSUM:08x}"
    try:
        return cast(Function, jit(cache=True, **options)(function))
    except RuntimeError:  # Neither the package's directory nor the user's cache is writable.
        return cast(Function, jit(**options)(function))


# Kernels never allocate, so they disable Numba's runtime (NRT), which counts references at every call.
_jit_for_cpu = partial(numba.njit, nogil=True, forceinline=True, error_model="numpy", _nrt=False, no_cfunc_wrapper=True)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile for the CPU with strict IEEE floating point, which the physics requires."""
    return compile_cached(function, _jit_for_cpu)


def rendering_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile for the CPU with the fast-math flags that let LLVM vectorize loops over pixels."""
    return compile_cached(function, _jit_for_cpu, fastmath={"nnan", "nsz", "contract", "arcp"})


def create_aligned_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """Return float32 zeros aligned to a cache line, so that no vector load spans two lines."""
    size = math.prod(shape)
    buffer = np.zeros(size + _CACHE_LINE_FLOATS, np.float32)
    start = -buffer.ctypes.data // buffer.itemsize % _CACHE_LINE_FLOATS
    return buffer[start : start + size].reshape(shape)

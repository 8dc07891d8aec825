"""Atomic writes, and serialization of trees of arrays and JSON values as safetensors. No pickle is ever read."""

import json
import os
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from mindseye.errors import MindseyeError

FORMAT_VERSION = 3
"""The version that is written. Version 1 has no checksum, may lack keys, and has no settings in its manifest.
Version 2 lacks the keys in `migrations.py`."""
Tree = dict[str, Any]
"""Nested dicts and lists whose leaves are NumPy arrays or JSON values."""

_INDEX_KEY = "mindseye.json"
_CHECKSUM_KEY = "mindseye.crc32"


@contextmanager
def open_atomic_path(path: Path, shared: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write to, which is synced to disk and renamed to `path` if the block succeeds.

    Set `shared` if other processes may write `path` concurrently; the temporary name is then unique.
    """
    name = f"{uuid.uuid4().hex}.{path.name}" if shared else path.name
    temporary_path = path.with_name(f".partial.{name}")  # The suffix is kept: ffmpeg selects the container by it.
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes, shared: bool = False) -> None:
    with open_atomic_path(path, shared) as temporary_path:
        temporary_path.write_bytes(data)


def check_format_version(version: object, source: object) -> None:
    """Raise a `MindseyeError` that names `source` if `version` is unsupported."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise MindseyeError(f"{source} has format {version!r}; expected 1 to {FORMAT_VERSION}, so upgrade mindseye")


def _compute_checksum(arrays: dict[str, np.ndarray]) -> int:
    checksum = 0
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].tobytes(), checksum)
    return checksum


def pack_tree(kind: str, tree: Tree) -> bytes:
    """Serialize `tree` as a checkpoint of `kind`: "agent", "vision", "search" or "shard".

    Each array becomes a tensor. The structure is JSON in an additional tensor, with each array replaced by its name.
    """
    arrays = {}

    def extract_arrays(value: Any, name: str) -> Any:
        if isinstance(value, np.ndarray):
            arrays[name] = np.asarray(value, order="C")  # safetensors ignores strides, which corrupts any other order.
            return {"$array": name}
        if isinstance(value, dict):
            return {key: extract_arrays(item, f"{name}/{key}") for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [extract_arrays(item, f"{name}/{position}") for position, item in enumerate(value)]
        return value

    index = json.dumps({"format": FORMAT_VERSION, "kind": kind, "tree": extract_arrays(tree, kind)})
    arrays[_INDEX_KEY] = np.frombuffer(index.encode(), np.uint8)
    return safetensors.numpy.save(arrays | {_CHECKSUM_KEY: np.array(_compute_checksum(arrays), np.int64)})


def unpack_tree(kind: str, data: bytes, source: object) -> Tree:
    """Invert `pack_tree`, except that tuples become lists. Raises as `unpack_tree_with_version` does."""
    return unpack_tree_with_version(kind, data, source)[0]


def unpack_tree_with_version(kind: str, data: bytes, source: object) -> tuple[Tree, int]:
    """Return the tree in `data` and its format version.

    Raises a `MindseyeError` that names `source` if `data` is corrupt, is not of `kind` or has an unsupported version.
    """
    try:
        arrays = safetensors.numpy.load(data)
        index = json.loads(
            arrays[_INDEX_KEY].tobytes(),
            object_hook=lambda item: arrays[item["$array"]] if "$array" in item else item,
        )
        check_format_version(index["format"], source)
        if index["format"] > 1 and arrays.pop(_CHECKSUM_KEY).item() != _compute_checksum(arrays):
            raise MindseyeError(f"{source} is corrupt: its content does not match its checksum")
        if index["kind"] != kind:
            raise MindseyeError(f"{source} contains the {index['kind']} checkpoint; expected the {kind} checkpoint")
        return index["tree"], index["format"]
    except SafetensorError, KeyError, TypeError, ValueError, RecursionError:
        raise MindseyeError(f"{source} is truncated, corrupt or not a mindseye {kind} file") from None

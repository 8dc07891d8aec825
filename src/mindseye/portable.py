"""Serializing user code for workers that cannot import it, such as a function defined in a notebook.

The code is pickled by value, passed only between the processes of one run, and never written to a file.
"""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import cloudpickle


class PortableFunction:
    """A callable wrapper that is pickled with cloudpickle, at most once."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    @cached_property
    def _pickled_function(self) -> bytes:
        return cloudpickle.dumps(self._function)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_function, (self._pickled_function,)

    def __deepcopy__(self, memo: dict[int, Any]) -> PortableFunction:
        return self


@lru_cache(8)
def _load_function(pickled_function: bytes) -> PortableFunction:
    """Return the same object for equal bytes, so that a worker reuses its agent and environment across shards."""
    return PortableFunction(cloudpickle.loads(pickled_function))

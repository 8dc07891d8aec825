"""Wall-clock timing for the benchmarks."""

import time
from collections.abc import Callable
from typing import Self


class Timer:
    """A context manager that adds the duration of each `with` block to `seconds`."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def __enter__(self) -> Self:
        self._start_time = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._start_time


def measure_call_rate(function: Callable[[], object], min_seconds: float = 1.0) -> float:
    """Return the calls of `function` per second, over at least `min_seconds` after one warm-up call."""
    function()
    timer = Timer()
    call_count = 0
    while timer.seconds < min_seconds:
        with timer:
            function()
        call_count += 1
    return call_count / timer.seconds

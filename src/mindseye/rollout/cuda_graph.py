"""Replaying a function as a CUDA graph, which removes the cost of launching its kernels from Python."""

import threading
from collections.abc import Callable

import torch


class _CaptureResources(threading.local):
    """A thread's graphs share one stream and one memory pool, so repeated captures allocate no more memory."""

    stream: torch.cuda.Stream | None = None
    last_graph: torch.cuda.CUDAGraph | None = None
    """The pool exists for as long as a graph refers to it."""


_resources = _CaptureResources()


class CudaGraphFunction:
    """Calls `function` directly once, then captures it and replays the graph at each later call.

    `function` must keep its inputs and outputs in tensors that it updates in place, and never wait for the GPU.
    """

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._is_warm = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if not self._graph:
            stream = _resources.stream = _resources.stream or torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                if self._is_warm:
                    self._capture()
                else:  # The first call compiles kernels and creates library handles, which a capture cannot do.
                    self._function()
            torch.cuda.current_stream().wait_stream(stream)
            self._is_warm = True
        if self._graph:
            self._graph.replay()

    def _capture(self) -> None:
        graph = torch.cuda.CUDAGraph()
        pool = _resources.last_graph.pool() if _resources.last_graph else None
        # `torch.cuda.graph` would also synchronize the device and empty the allocator's cache at every capture.
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            self._function()
        finally:
            graph.capture_end()
        self._graph = _resources.last_graph = graph

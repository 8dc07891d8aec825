"""Where a vector environment steps and renders, and the array type that it returns."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from mindseye.conversion import format_value
from mindseye.envs.batched_env import StepResult
from mindseye.envs.gymnasium_adapter import MIN_FRAME_SIZE, GymnasiumAdapter
from mindseye.errors import MindseyeError, import_optional

_MIN_CHUNK_SIZE = 5  # Frames. Dispatching fewer to a thread takes longer than rendering them.
_MAX_CUDA_FRAME_SIZE = 256  # A block has a thread for each column, and registers for at least this many threads.


class Backend(Protocol):
    """Steps and renders the environments of an adapter. `env_indices` are sorted and distinct."""

    def step(self, env_indices: np.ndarray, actions: np.ndarray) -> StepResult:
        """Apply `actions`, in the simulator's units, and update the host arrays that infos and flags depend on."""

    def render_observations(self, env_indices: np.ndarray) -> Any:
        """Return new uint8 observations (len(env_indices), *observation_shape), in the output array type."""

    def convert_output(self, array: np.ndarray) -> Any:
        """Return `array` in the output array type. The result may share its memory."""

    def upload_state(self, env_indices: np.ndarray) -> None:
        """Adopt the host's state of `env_indices`, after the host has changed it."""

    def download_state(self) -> None:
        """Update all of the host's state arrays."""

    def close(self) -> None:
        """Stop any threads."""


@lru_cache
def _split_into_chunks(frame_count: int, thread_count: int) -> tuple[slice, ...]:
    """Split `frame_count` frames into chunks of decreasing size (guided scheduling).

    Threads that take chunks in order then finish together, even on cores of unequal speed.
    """
    bounds = [0]
    while (remaining_count := frame_count - bounds[-1]) and thread_count > 1:
        chunk_size = max(4 * remaining_count // (5 * thread_count), _MIN_CHUNK_SIZE)
        bounds += range(bounds[-1] + chunk_size, frame_count, chunk_size)[: thread_count - 1]
        bounds.append(min(bounds[-1] + chunk_size, frame_count))
    return tuple(slice(*pair) for pair in pairwise(bounds)) or (slice(frame_count),)


class CpuBackend:
    """A `Backend` that renders in `thread_count` threads. `from_numpy` converts its outputs."""

    def __init__(self, adapter: GymnasiumAdapter, thread_count: int, from_numpy: Callable[[np.ndarray], Any]) -> None:
        self._adapter = adapter
        self._thread_count = thread_count
        self._from_numpy = from_numpy

    @cached_property
    def _thread_pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self._thread_count)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_thread_pool"}

    def step(self, env_indices: np.ndarray, actions: np.ndarray) -> StepResult:
        return self._adapter.batched_env.step(env_indices, actions, self._adapter.action_repeat)

    def render_observations(self, env_indices: np.ndarray) -> Any:
        observations = np.empty((len(env_indices), *self._adapter.observation_shape), np.uint8)
        thread_count = max(min(self._thread_count, len(env_indices) // _MIN_CHUNK_SIZE), 1)
        chunks = iter(_split_into_chunks(len(env_indices), thread_count))

        def render_chunks() -> None:
            for chunk in chunks:
                self._adapter.render_observations_into(env_indices[chunk], observations[chunk])

        futures = [self._thread_pool.submit(render_chunks) for _ in range(thread_count - 1)]
        render_chunks()
        for future in futures:
            future.result()
        return self._from_numpy(observations)

    def convert_output(self, array: np.ndarray) -> Any:
        return self._from_numpy(array)

    def upload_state(self, env_indices: np.ndarray) -> None:
        pass

    def download_state(self) -> None:
        pass

    def close(self) -> None:
        if thread_pool := vars(self).pop("_thread_pool", None):
            thread_pool.shutdown()


def create_backend(adapter: GymnasiumAdapter, device: Any, thread_count: int) -> Backend:
    """Return the backend for `device`: None for NumPy arrays, or a name or a `torch.device` for tensors.

    Raises `MindseyeError` if `device` is invalid or unavailable.
    """
    if device is None:
        return CpuBackend(adapter, thread_count, np.asarray)
    import torch

    name = str(device)
    if name == "cpu":
        return CpuBackend(adapter, thread_count, torch.from_numpy)
    if name not in ("cuda", "cuda:0"):
        raise MindseyeError(f"device is {format_value(device)}; expected None, 'cpu', 'cuda' or 'cuda:0'")
    if adapter.frame_size > _MAX_CUDA_FRAME_SIZE:
        raise MindseyeError(
            f"frame_size is {adapter.frame_size}; "
            f"expected an integer from {MIN_FRAME_SIZE} to {_MAX_CUDA_FRAME_SIZE} with device={name!r}"
        )
    if not torch.cuda.is_available():
        raise MindseyeError(f"device is {name!r}, but PyTorch finds no CUDA GPU; expected None or 'cpu'")
    import_optional("numba_cuda", "gpu")
    from mindseye.envs.gymnasium_cuda_backend import CudaBackend

    return CudaBackend(adapter, torch.device(name))

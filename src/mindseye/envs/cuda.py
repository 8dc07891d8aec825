"""The built-in simulators on a CUDA GPU, through the same physics and rendering functions as on a CPU.

The host generates tracks and mazes. Everything else stays on the device, in tensors that PyTorch owns, and kernels
run on PyTorch's current stream, so a CUDA graph can capture them. Only this module imports numba-cuda.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numba import cuda
from torch import Tensor

from mindseye.config.settings import FRAME_SIZE
from mindseye.envs.gymnasium_grayscale import compute_luma
from mindseye.envs.kernels import compile_cached

__all__ = ["CudaSimulator", "DeviceArray", "convert_frames_to_grayscale", "cuda", "cuda_kernel", "store_column"]

_STEP_BLOCK_SIZE = 32  # One warp, so that a small batch is distributed across many multiprocessors.

warnings.filterwarnings("ignore", "Grid size .* will likely result in GPU under-utilization")


def cuda_kernel(function: Callable[..., None]) -> Any:
    """Compile `function` as a CUDA kernel, with a disk cache."""
    return compile_cached(function, cuda.jit)


@cuda.jit(device=True)
def store_column(strip: np.ndarray, column: int, frame: np.ndarray) -> None:
    """Copy `strip` (height, 1, 3) into the first rows of `column` of `frame` (rows, width, 3)."""
    for row in range(len(strip)):
        for channel in range(3):
            frame[row, column, channel] = strip[row, 0, channel]


class DeviceArray:
    """A NumPy array of any dtype, records included, as the rows of a byte tensor."""

    def __init__(self, data: Tensor, row_shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.data = data
        self.shape = (len(data), *row_shape)
        self.dtype = dtype

    @classmethod
    def upload(cls, array: np.ndarray, device: torch.device) -> DeviceArray:
        """Copy `array` to `device`."""
        data = torch.from_numpy(np.ascontiguousarray(array).view(np.uint8).reshape(len(array), -1))
        return cls(data.to(device), array.shape[1:], array.dtype)

    def select(self, rows: Tensor) -> DeviceArray:
        """Return a copy of the rows with the indices `rows`."""
        return DeviceArray(self.data.index_select(0, rows), self.shape[1:], self.dtype)

    def download(self) -> np.ndarray:
        """Return the contents as a NumPy array on the host."""
        return self.data.numpy(force=True).view(self.dtype).reshape(self.shape)


def _convert_argument(value: object) -> Any:
    """Convert `value` to a Numba kernel argument, with no copy and no synchronization."""
    if isinstance(value, DeviceArray):
        description = {"shape": value.shape, "typestr": value.dtype, "data": (value.data.data_ptr(), False)}
        return cuda.from_cuda_array_interface(description | {"version": 3}, value.data, sync=False)
    return cuda.as_cuda_array(value, sync=False) if isinstance(value, Tensor) else value


def launch_kernel(kernel: Any, block_count: int, block_size: int, *arguments: object) -> None:
    """Launch `kernel` on PyTorch's current stream. `arguments` may include tensors and `DeviceArray` instances."""
    stream_handle = torch.cuda.current_stream().cuda_stream
    stream = cuda.external_stream(stream_handle) if stream_handle else 0
    kernel[block_count, block_size, stream](*map(_convert_argument, arguments))


@cuda_kernel
def convert_columns_to_grayscale(rgb_frames: np.ndarray, gray_frames: np.ndarray) -> None:
    """A kernel with a block for each frame and a thread for each column."""
    index = cuda.blockIdx.x
    column = cuda.threadIdx.x
    for row in range(gray_frames.shape[1]):
        pixel = rgb_frames[index, row, column]
        gray_frames[index, row, column] = compute_luma(pixel[0], pixel[1], pixel[2])


def convert_frames_to_grayscale(frames: Tensor) -> Tensor:
    """Convert uint8 `frames` (count, height, width, 3) to (count, height, width), on their device."""
    gray_frames = frames.new_empty(frames.shape[:3])
    launch_kernel(convert_columns_to_grayscale, len(frames), frames.shape[2], frames, gray_frames)
    return gray_frames


class CudaSimulator:
    """A batch of episodes of `host`'s environment on `device`. A subclass names its arrays and its kernels.

    `step_kernel` has a thread for each episode, and takes the state arrays, then actions, active_mask, repeat,
    max_steps, rewards and done. A render kernel has a block for each frame and a thread for each column, and takes
    cameras, the geometry arrays, the constants, geometry_indices, active_mask, height and frames. It renders the first
    `height` rows of each frame.
    """

    step_kernel: Any
    get_render_kernel: Callable[[int], Any]
    """Return the render kernel for frames of at most this height, which sizes its thread-local arrays."""
    camera_name: str
    geometry_names: Sequence[str]
    result_names: Sequence[str]
    """The state arrays that the host's timeout penalty and outcomes read."""

    def __init__(self, host: Any, device: torch.device) -> None:
        self.host = host
        self._device = device

    def get_host_state(self) -> dict[str, np.ndarray]:
        """Return the state arrays of the host's last reset, each with a row for each episode."""
        raise NotImplementedError

    def get_host_constants(self) -> list[np.ndarray]:
        """Return the read-only arrays that the render kernel takes, such as textures."""
        return []

    @cached_property
    def _constants(self) -> list[DeviceArray]:
        return [DeviceArray.upload(array, self._device) for array in self.get_host_constants()]

    def reset(self, seeds: np.ndarray) -> None:
        """Start one episode for each of `seeds` on the host, and upload their state."""
        distinct_seeds, inverse = np.unique(seeds, return_inverse=True)
        self.host.reset(distinct_seeds)
        rows = torch.from_numpy(inverse).to(self._device)
        host_state = self.get_host_state().items()
        self._state = {name: DeviceArray.upload(array, self._device).select(rows) for name, array in host_state}
        self._env_indices = torch.arange(len(seeds), device=self._device)

    def allocate(self) -> None:
        """Allocate uninitialized state for the host's episodes, for `upload_state`."""
        self._state = {}
        for name, array in self.get_host_state().items():
            data = torch.empty(len(array), array[:1].nbytes, dtype=torch.uint8, device=self._device)
            self._state[name] = DeviceArray(data, array.shape[1:], array.dtype)
        self._env_indices = torch.arange(len(data), device=self._device)

    def upload_state(self, env_indices: np.ndarray) -> None:
        """Copy the host's state of `env_indices` to the device."""
        rows = torch.from_numpy(env_indices).to(self._device)
        for name, array in self.get_host_state().items():
            self._state[name].data.index_copy_(0, rows, DeviceArray.upload(array[env_indices], self._device).data)

    def download_state(self, names: Sequence[str]) -> None:
        """Overwrite the host's arrays `names` with those on the device. An array that no kernel takes is skipped."""
        for name in self._state.keys() & names:
            getattr(self.host, name)[...] = self._state[name].download()

    def step(self, actions: Tensor, active_mask: Tensor, repeat: int) -> tuple[Tensor, Tensor]:
        """Apply float64 `actions` for `repeat` steps. Return rewards and done flags, both 0 in inactive rows."""
        rewards = actions.new_empty(len(actions))
        done = torch.empty_like(active_mask)
        arguments = (
            *self._state.values(),
            actions.contiguous(),
            active_mask,
            repeat,
            self.host.max_steps,
            rewards,
            done,
        )
        self._launch_per_episode(self.step_kernel, *arguments)
        return rewards, done

    def render_frames(self, active_mask: Tensor, size: int) -> Tensor:
        """Return uint8 (episodes, size, size, 3), with arbitrary pixels in inactive rows."""
        frames = self._allocate_frames(len(active_mask), size)
        self._render_episodes(active_mask, size, frames)
        return frames

    def render_with_dashboard(self, active_mask: Tensor, size: int) -> Tensor:
        """Like `render_frames`, but with the dashboard, in an environment that has one."""
        raise NotImplementedError

    def sample_views(
        self, rng: np.random.Generator, scene_count: int, view_count: int, size: int
    ) -> tuple[Tensor, np.ndarray]:
        """Like `ViewSampler.sample_views`, but render the frames on the device."""
        scenes = self.host.sample_scenes(rng, scene_count, view_count)
        cameras, *geometry = (DeviceArray.upload(array, self._device) for array in (scenes.cameras, *scenes.geometry))
        indices = torch.from_numpy(scenes.geometry_indices).to(self._device)
        frames = self._allocate_frames(len(indices), size)
        self._render(cameras, geometry, indices, torch.ones_like(indices, dtype=torch.bool), size, frames)
        return frames.unflatten(0, (scene_count, view_count)), scenes.poses

    def _allocate_frames(self, frame_count: int, size: int) -> Tensor:
        return torch.empty(frame_count, size, size, 3, dtype=torch.uint8, device=self._device)

    def _render_episodes(self, active_mask: Tensor, height: int, frames: Tensor) -> None:
        geometry = [self._state[name] for name in self.geometry_names]
        self._render(self._state[self.camera_name], geometry, self._env_indices, active_mask, height, frames)

    def _render(
        self,
        cameras: DeviceArray,
        geometry: list[DeviceArray],
        indices: Tensor,
        active_mask: Tensor,
        height: int,
        frames: Tensor,
    ) -> None:
        kernel = self.get_render_kernel(max(height, FRAME_SIZE))  # All of the agents' frame sizes share a kernel.
        arguments = cameras, *geometry, *self._constants, indices, active_mask, height, frames
        launch_kernel(kernel, len(frames), frames.shape[2], *arguments)

    def _launch_per_episode(self, kernel: Any, *arguments: object) -> None:
        launch_kernel(kernel, -(-len(self._env_indices) // _STEP_BLOCK_SIZE), _STEP_BLOCK_SIZE, *arguments)

    def download_results(self) -> Any:
        """Return the host environment, with its `result_names` arrays replaced by those on the device."""
        for name in self.result_names:
            setattr(self.host, name, self._state[name].download())
        return self.host

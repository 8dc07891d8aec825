"""The racing simulator's CUDA kernels."""

from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from mindseye.envs.cuda import CudaSimulator, cuda, cuda_kernel, store_column
from mindseye.envs.racing.dashboard import count_view_rows, render_dashboard
from mindseye.envs.racing.env import compute_dashboard_score, set_view, step_car
from mindseye.envs.racing.raster import PADDING_ROWS, PLANE_COUNT
from mindseye.envs.racing.renderer import render_strip


@cuda_kernel
def step_cars(
    cars: np.ndarray,
    laps: np.ndarray,
    tracks: np.ndarray,
    tile_counts: np.ndarray,
    views: np.ndarray,
    actions: np.ndarray,
    active_mask: np.ndarray,
    repeat: int,
    max_steps: int,
    rewards: np.ndarray,
    done: np.ndarray,
) -> None:
    """Racing's `CudaSimulator.step_kernel`."""
    index = cuda.grid(1)
    if index >= len(cars):
        return
    rewards[index] = 0.0
    done[index] = False
    if active_mask[index]:
        rewards[index] = step_car(cars[index], laps[index], tracks[index], actions[index], repeat, max_steps)
        done[index] = laps[index].done
        set_view(cars[index], laps[index], views[index])


@cache
def get_render_kernel(max_height: int) -> Any:
    """Racing's `CudaSimulator.get_render_kernel`."""
    canvas_rows = max_height + PADDING_ROWS

    @cuda_kernel
    def render_tracks(
        views: np.ndarray,
        tracks: np.ndarray,
        tile_counts: np.ndarray,
        track_indices: np.ndarray,
        active_mask: np.ndarray,
        height: int,
        frames: np.ndarray,
    ) -> None:
        index = cuda.blockIdx.x
        column = cuda.threadIdx.x
        width = frames.shape[2]
        if not active_mask[index]:
            return
        canvas = cuda.local.array((canvas_rows, PLANE_COUNT, 1), np.float32)[: height + PADDING_ROWS]
        strip = cuda.local.array((max_height, 1, 3), np.uint8)[:height]
        for row in range(len(canvas)):
            for plane in range(PLANE_COUNT):
                canvas[row, plane, 0] = 0
        track_index = track_indices[index]
        render_strip(views[index], tracks[track_index, : tile_counts[track_index]], column, width, canvas, strip)
        store_column(strip, column, frames[index])

    return render_tracks


@cuda_kernel
def render_dashboards(cars: np.ndarray, laps: np.ndarray, active_mask: np.ndarray, frames: np.ndarray) -> None:
    """A kernel with a thread for each frame."""
    index = cuda.grid(1)
    if index < len(cars) and active_mask[index]:
        render_dashboard(cars[index], compute_dashboard_score(laps[index]), frames[index])


class CudaRacingSimulator(CudaSimulator):
    """`BatchedRacingEnv` on a CUDA device."""

    step_kernel = step_cars
    get_render_kernel = staticmethod(get_render_kernel)
    camera_name = "views"
    geometry_names = ("tracks", "tile_counts")
    result_names = ("laps",)

    def get_host_state(self) -> dict[str, np.ndarray]:
        host = self.host
        views = host.compute_views(np.arange(len(host.cars)))
        tile_counts = host.tile_counts
        return {"cars": host.cars, "laps": host.laps, "tracks": host.tracks, "tile_counts": tile_counts, "views": views}

    def render_with_dashboard(self, active_mask: Tensor, size: int) -> Tensor:
        frames = self._allocate_frames(len(active_mask), size)
        self._render_episodes(active_mask, count_view_rows(size), frames)
        self._launch_per_episode(render_dashboards, self._state["cars"], self._state["laps"], active_mask, frames)
        return frames

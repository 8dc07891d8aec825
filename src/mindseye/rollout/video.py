"""Writing MP4 files, and recording the video of one episode."""

import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Any

import numpy as np
from imageio_ffmpeg import get_ffmpeg_exe
from torch import Tensor

from mindseye.envs.batched_env import BatchedEnv
from mindseye.envs.env_config import EnvConfig
from mindseye.errors import MindseyeError
from mindseye.models.agent import Agent
from mindseye.models.noise import Noise
from mindseye.models.vision import VisionFactory
from mindseye.rollout.devices import CPU
from mindseye.rollout.encoded_env import EncodedEnv
from mindseye.rollout.loop import run_rollout
from mindseye.rollout.results import RolloutResult
from mindseye.rollout.runner import worker_cache
from mindseye.rollout.workers import WorkerPool
from mindseye.storage.agent_file import pack_agent
from mindseye.storage.files import open_atomic_path


def _start_ffmpeg(path: Path, fps: float, frame_shape: tuple[int, ...], log_file: IO[bytes]) -> subprocess.Popen:
    input_options = f"-f rawvideo -pix_fmt rgb24 -s {frame_shape[1]}x{frame_shape[0]} -r {fps} -i -"
    output_options = "-vcodec libx264 -pix_fmt yuv420p -crf 25 -preset veryfast"
    command = [get_ffmpeg_exe(), *f"-y -v error {input_options} {output_options}".split(), str(path.resolve())]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log_file)


@contextmanager
def open_video_writer(path: Path, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends a uint8 frame (height, width, 3) to an MP4. The height and width must be even.

    `path` is replaced only on success, and a failure of ffmpeg raises `MindseyeError`. imageio's writer ignores
    ffmpeg's exit status, so it would report a truncated video as complete.
    """
    with open_atomic_path(path) as temporary_path, TemporaryFile() as log_file:
        temporary_path.touch()  # An unwritable directory then raises here, with its path, and not inside ffmpeg.
        process: Any = None

        def add_frame(frame: np.ndarray) -> None:
            nonlocal process
            process = process or _start_ffmpeg(temporary_path, fps, frame.shape, log_file)
            with suppress(BrokenPipeError):  # The exit status reports it.
                process.stdin.write(frame.tobytes())

        try:
            yield add_frame
        finally:
            if process:
                process.communicate()
        log_file.seek(0)
        # ffmpeg can log a failed write of the trailer and still exit with status 0.
        if (errors := log_file.read().decode(errors="replace").splitlines()) or process.returncode:
            cause = errors[0] if errors else f"exit status {process.returncode}"
            raise MindseyeError(f"ffmpeg could not write {path.name}: {cause}")


class _CallbackEnv(EncodedEnv):
    def __init__(self, env: BatchedEnv, agent: Agent, on_decision: Callable[[], object]) -> None:
        super().__init__(env, agent)
        self._on_decision = on_decision

    def observe(self, env_indices: Tensor, active_mask: Tensor, noise: Noise) -> Tensor:
        self._on_decision()
        return super().observe(env_indices, active_mask, noise)


def run_observed_episode(agent: Agent, env: BatchedEnv, seed: int, on_decision: Callable[[], object]) -> RolloutResult:
    """Run and record one episode at environment index 0, calling `on_decision` before each decision."""
    callback_env = _CallbackEnv(env, agent, on_decision)
    return run_rollout(agent, callback_env, agent.weights.numpy()[None], np.array([seed]), record=True)


def get_decisions_per_second(agent: Agent, env: BatchedEnv) -> float:
    return env.steps_per_second / agent.architecture.repeat


def _record_episode_video(
    packed_agent: bytes, vision_model: VisionFactory | None, env_config: EnvConfig, seed: int
) -> tuple[bytes, float]:
    agent = worker_cache.get_agent(packed_agent, vision_model, CPU)
    env = worker_cache.get_batched_env(env_config, agent.interface)
    with TemporaryDirectory() as directory:
        path = Path(directory, "episode.mp4")
        with open_video_writer(path, get_decisions_per_second(agent, env)) as add_frame:
            result = run_observed_episode(agent, env, seed, lambda: add_frame(env.render_preview(0)))
        return path.read_bytes(), result.returns.item()


def submit_episode_video(
    agent: Agent, env_config: EnvConfig, seed: int, pool: WorkerPool
) -> Future[tuple[bytes, float]]:
    """Return a future of an MP4 in real time, with a frame for each decision, and the episode's return."""
    return pool.executor.submit(_record_episode_video, pack_agent(agent), agent.vision_model, env_config, seed)

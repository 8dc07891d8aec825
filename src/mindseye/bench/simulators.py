"""The throughput of the Gymnasium environments. The policy is not timed, and each environment has its own track."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from mindseye.bench import Measurement
from mindseye.bench.peers import (
    ENVPOOL,
    GYMNASIUM,
    REINFORS,
    TARGET_SPEED,
    ZOOM_FRAME_COUNT,
    ReinforsEnv,
    compute_actions_from_observations,
    compute_scripted_actions,
    create_peer_env,
    is_peer_installed,
)
from mindseye.bench.timing import Timer

_RACING_ID = "mindseye/CarRacing-v0"
_MAZE_ID = "mindseye/Maze-v0"
_ENV_COUNT = 64
_ENVPOOL_FRAME_COUNT = 5000
_ROUND_COUNT = 5
_EPISODE_FRAME_COUNT = 1000
_ACTION_REPEAT = 4

Policy = Callable[[np.ndarray, dict[str, Any]], np.ndarray]
"""Maps a batch of observations and the infos to a batch of actions."""


def _compute_rgb_racing_actions(observations: np.ndarray, _: dict[str, Any]) -> np.ndarray:
    return compute_actions_from_observations(observations)


def _compute_grayscale_racing_actions(observations: np.ndarray, infos: dict[str, Any]) -> np.ndarray:
    frames = np.broadcast_to(observations[..., None], (*observations.shape, 3))
    return compute_scripted_actions(frames, infos["speed"] < TARGET_SPEED)


def _measure_step_rate(
    env: Any, step_count: int, warm_up_count: int = 5, policy: Policy = _compute_rgb_racing_actions
) -> float:
    """Return the steps per second of `env`, summed over a vector environment's members, and close it."""
    is_single_env = isinstance(env, gymnasium.Env) and not hasattr(env, "all_env_ids")  # envpool subclasses `Env`.
    observations, infos = env.reset()
    timer = Timer()
    for step in range(-warm_up_count, step_count):
        if step == 0:
            timer = Timer()  # Discards the warm-up.
        actions = policy(observations[None], infos)[0] if is_single_env else policy(observations, infos)
        with timer:
            observations, _, terminated, truncated, infos = env.step(actions)
            if is_single_env and (terminated or truncated):
                observations, infos = env.reset()
    env.close()
    return step_count * (1 if is_single_env else len(observations)) / timer.seconds


def _measure_envpool_rate(thread_count: int) -> float:
    """Return envpool's frames per second, or 0 if it is not installed."""
    if not is_peer_installed(ENVPOOL):
        return 0.0
    env = create_peer_env(ENVPOOL, _ENV_COUNT, thread_count)
    return _measure_step_rate(env, _ENVPOOL_FRAME_COUNT // _ENV_COUNT, ZOOM_FRAME_COUNT)


def compare_with_envpool(measure_rate: Callable[[], float], core_count: int) -> tuple[float, float | None]:
    """Return the medians of `measure_rate` and of envpool's frame rate, which is None if it is not installed.

    The two alternate, so that both run under the same machine load.
    """
    rounds = [(measure_rate(), _measure_envpool_rate(core_count)) for _ in range(_ROUND_COUNT)]
    rate, peer_rate = np.median(rounds, 0).tolist()
    return rate, peer_rate or None


def _measure_racing_vector_env(env_count: int, thread_count: int, step_count: int) -> float:
    return _measure_step_rate(gymnasium.make_vec(_RACING_ID, env_count, num_threads=thread_count), step_count)


def _measure_native_options() -> float:
    """Return the simulated frames per second with 64x64 grayscale observations and an action repeat."""
    env = gymnasium.make_vec(_RACING_ID, _ENV_COUNT, frame_size=64, grayscale=True, action_repeat=_ACTION_REPEAT)
    step_count = _EPISODE_FRAME_COUNT // _ACTION_REPEAT
    return _ACTION_REPEAT * _measure_step_rate(env, step_count, policy=_compute_grayscale_racing_actions)


def _compare_native_options_with_defaults() -> Measurement:
    rounds = [
        (_measure_native_options(), _measure_racing_vector_env(_ENV_COUNT, 1, _EPISODE_FRAME_COUNT))
        for _ in range(2 * _ROUND_COUNT)
    ]
    rate, default_rate = np.median(rounds, 0).tolist()
    workload = f"make_vec, racing, 64x64 grayscale, repeat {_ACTION_REPEAT}, {_ENV_COUNT} environments, 1 core"
    return Measurement(workload, "frames/s", rate, "make_vec with 96x96 RGB, repeat 1", default_rate)


def _compute_maze_actions(observations: np.ndarray, _: dict[str, Any]) -> np.ndarray:
    """Move forward, with a pseudorandom turn that one pixel determines."""
    return np.column_stack([observations[:, 40, 32, 0] % 16 / 8 - 1, np.ones(len(observations))])


def _benchmark_racing(core_count: int) -> Iterator[Measurement]:
    for thread_count in sorted({1, core_count}):
        measure_rate = partial(_measure_racing_vector_env, _ENV_COUNT, thread_count, 2 * _EPISODE_FRAME_COUNT)
        rate, peer_rate = compare_with_envpool(measure_rate, thread_count)
        workload = f"make_vec, racing, {_ENV_COUNT} environments, {thread_count} cores"
        yield Measurement(workload, "frames/s", rate, ENVPOOL, peer_rate)
    yield _compare_native_options_with_defaults()
    peer_rate = _measure_step_rate(gymnasium.make("CarRacing-v3"), 1000) if is_peer_installed(GYMNASIUM) else None
    rate = _measure_step_rate(gymnasium.make(_RACING_ID), 20_000)
    yield Measurement("make, racing", "frames/s", rate, GYMNASIUM, peer_rate)
    peer_rate = _measure_step_rate(ReinforsEnv(), 2000, ZOOM_FRAME_COUNT) if is_peer_installed(REINFORS) else None
    yield Measurement("make, racing", "frames/s", rate, REINFORS, peer_rate)
    for env_count in (8, 10 * _ENV_COUNT):
        rate = _measure_racing_vector_env(env_count, core_count, 1000)
        yield Measurement(f"make_vec, racing, {env_count} environments, {core_count} cores", "frames/s", rate)


def _benchmark_maze() -> Iterator[Measurement]:
    for label, generated in {"three layouts": False, "generated": True}.items():
        env = gymnasium.make_vec(_MAZE_ID, _ENV_COUNT, generated=generated)
        rate = _measure_step_rate(env, 1504, policy=_compute_maze_actions)
        yield Measurement(f"make_vec, maze, {label}, {_ENV_COUNT} environments, 1 core", "decisions/s", rate)
    rate = _measure_step_rate(gymnasium.make(_MAZE_ID), 15_000, policy=_compute_maze_actions)
    yield Measurement("make, maze", "decisions/s", rate)


def run_benchmarks(core_count: int) -> Iterator[Measurement]:
    yield from _benchmark_racing(core_count)
    yield from _benchmark_maze()

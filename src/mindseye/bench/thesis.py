"""One generation with the thesis' networks: its Tables 3.3 and 4.4, and the same networks on the peers.

The networks are untrained. They compute every decision, but the scripted policy steers, so that the cars complete laps.
"""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from mindseye.bench import Measurement
from mindseye.bench.peers import (
    ENVPOOL,
    GYMNASIUM,
    TARGET_SPEED,
    VIEW_ROW_COUNT,
    ZOOM_FRAME_COUNT,
    compute_actions_from_observations,
    compute_scripted_actions,
    create_peer_env,
    is_peer_installed,
)
from mindseye.bench.timing import Timer
from mindseye.config.settings import FRAME_SIZE, SettingValues
from mindseye.envs.batched_env import StepResult
from mindseye.envs.defaults import resolve_settings
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.maze.env import BatchedMazeEnv
from mindseye.envs.maze.layout import load_shipped_layouts
from mindseye.envs.racing.env import MAX_FRAMES, BatchedRacingEnv
from mindseye.models.agent import Agent, AgentState
from mindseye.models.compiled_agent import compile_agent
from mindseye.models.precision import has_bfloat16
from mindseye.rollout.devices import CPU
from mindseye.rollout.encoded_env import EncodedEnv
from mindseye.rollout.loop import run_rollout
from mindseye.rollout.workers import open_local_executor
from mindseye.training.factories import create_agent

_EPISODE_COUNT = 192
_TRIAL_COUNT = 12
# Each row is `vision`, `repeat` and the thesis' seconds per generation.
_TABLE_4_4 = (("vae", 4, 22), ("vae", 2, 37), ("gqn", 2, 45), ("vae", 1, 68))
_PEER_DECISION_COUNTS = {ENVPOOL: 20, GYMNASIUM: 200}
_MAZE_TRIAL_COUNT = 16
_MAZE_DECISION_COUNT = 250
_WORKER_STARTUP_SECONDS = 3


class _Timing(NamedTuple):
    decision_count: int
    seconds: float


def _create_compiled_agent(overrides: SettingValues, env_name: str = "racing", preset: str = "thesis") -> Agent:
    return compile_agent(create_agent(EnvConfig(env_name), resolve_settings(env_name, preset, overrides)))


class _ScriptedEnv(EncodedEnv):
    """Ignores the agent's actions, and applies the scripted policy's."""

    batched_env: BatchedRacingEnv

    def reset(self, seeds: np.ndarray) -> AgentState:
        self._scripted_actions = np.zeros((len(seeds), 3))
        return super().reset(seeds)

    def render_frames(self, env_indices: np.ndarray) -> np.ndarray:
        frames = super().render_frames(env_indices)
        cars = self.batched_env.cars
        speeds = np.hypot(cars["vx"][env_indices], cars["vy"][env_indices])
        self._scripted_actions[env_indices] = compute_scripted_actions(frames, speeds < TARGET_SPEED)
        return frames

    def apply_actions(self, env_indices: np.ndarray, env_actions: np.ndarray) -> StepResult:
        return super().apply_actions(env_indices, self._scripted_actions[env_indices])


def _time_rollout(agent: Agent, env: EncodedEnv, seeds: np.ndarray) -> _Timing:
    with Timer() as timer:
        result = run_rollout(agent, env, np.tile(agent.weights.numpy(), (len(seeds), 1)), seeds)
    return _Timing(result.decision_counts.sum(), timer.seconds)


def _time_mindseye_shard(episode_count: int, overrides: SettingValues, frame_count: int) -> _Timing:
    agent = _create_compiled_agent(overrides)
    seeds = np.arange(episode_count) % _TRIAL_COUNT
    _time_rollout(agent, _ScriptedEnv(BatchedRacingEnv(4), agent), seeds)  # Warm-up.
    return _time_rollout(agent, _ScriptedEnv(BatchedRacingEnv(frame_count), agent), seeds)


@torch.inference_mode()
def _time_peer_shard(episode_count: int, overrides: SettingValues, peer: str) -> _Timing:
    env_count = episode_count if peer == ENVPOOL else 1
    decision_count = _PEER_DECISION_COUNTS[peer]
    agent = _create_compiled_agent(overrides)
    env = create_peer_env(peer, env_count)
    state = agent.create_state(np.arange(env_count))
    controllers = agent.weights.expand(env_count, -1)
    observations = env.reset()[0]
    timer = Timer()
    for decision in range(-ZOOM_FRAME_COUNT // agent.architecture.repeat, decision_count):
        if decision == 0:
            timer = Timer()  # Discards the initial zoom.
        with timer:
            if decision >= -1:  # The networks have one warm-up decision.
                images = torch.from_numpy(observations[:, :VIEW_ROW_COUNT]).permute(0, 3, 1, 2)
                images = functional.interpolate(images, (FRAME_SIZE, FRAME_SIZE), mode="bilinear", antialias=True)
                batches = images.permute(0, 2, 3, 1).split(agent.encoder.batch_size)
                state = agent.compute_action(agent.encode_batches(batches, state.noise), state, controllers)
            actions = compute_actions_from_observations(observations)
            for _ in range(agent.architecture.repeat):
                observations = env.step(actions)[0]
    return _Timing(env_count * decision_count, timer.seconds)


def _measure_decision_rate(
    executor: Executor, core_count: int, time_shard: Callable[..., _Timing], *arguments: Any
) -> float:
    """Return the decisions per second of a generation with one shard for each core."""
    shard_size = math.ceil(_EPISODE_COUNT / core_count)
    futures = [executor.submit(time_shard, shard_size, *arguments) for _ in range(core_count)]
    timings = [future.result() for future in futures]
    return sum(timing.decision_count for timing in timings) / max(timing.seconds for timing in timings)


def _benchmark_table_4_4(executor: Executor, core_count: int) -> Iterator[Measurement]:
    for vision, repeat, thesis_seconds in _TABLE_4_4:
        overrides = {"vision": vision, "repeat": repeat}
        decision_rate = _measure_decision_rate(executor, core_count, _time_mindseye_shard, overrides, MAX_FRAMES)
        seconds = _EPISODE_COUNT * MAX_FRAMES / repeat / decision_rate
        workload = f"Table 4.4, {vision.upper()}, repeat {repeat}, {core_count} cores"
        yield Measurement(workload, "s a generation", seconds, "the thesis' time", thesis_seconds)


def _benchmark_peers(executor: Executor, core_count: int) -> Iterator[Measurement]:
    for bfloat16 in sorted({has_bfloat16(CPU), False}, reverse=True):
        overrides = {"bfloat16": bfloat16}
        workload = f"the thesis' GQN and memory, {'bf16' if bfloat16 else 'fp32'}, {core_count} cores"
        rate = _measure_decision_rate(executor, core_count, _time_mindseye_shard, overrides, MAX_FRAMES // 4)
        for peer, mode in {ENVPOOL: "batched", GYMNASIUM: "one episode at a time"}.items():
            peer_rate = None
            if is_peer_installed(peer):
                peer_rate = _measure_decision_rate(executor, core_count, _time_peer_shard, overrides, peer)
            yield Measurement(workload, "decisions/s", rate, f"{peer}, {mode}", peer_rate)


def _benchmark_table_3_3(preset: str) -> Measurement:
    agent = _create_compiled_agent({"optimizer": "cmaes"}, "maze", preset)
    seeds = np.arange(_MAZE_TRIAL_COUNT)
    env = EncodedEnv(BatchedMazeEnv(load_shipped_layouts(), max_steps=_MAZE_DECISION_COUNT), agent)
    _time_rollout(agent, env, seeds[:1])  # Warm-up.
    decision_count = _MAZE_TRIAL_COUNT * _MAZE_DECISION_COUNT
    batched_rate = decision_count / _time_rollout(agent, env, seeds).seconds
    sequential_rate = decision_count / sum(_time_rollout(agent, env, seed).seconds for seed in seeds[:, None])
    workload = f"Table 3.3, {preset} networks, batched, 1 core"
    return Measurement(workload, "decisions/s", batched_rate, "one episode at a time", sequential_rate)


def run_benchmarks(core_count: int) -> Iterator[Measurement]:
    with open_local_executor(core_count, processes=True) as executor:
        list(executor.map(time.sleep, [_WORKER_STARTUP_SECONDS] * core_count))  # Starts every worker process.
        yield from _benchmark_table_4_4(executor, core_count)
        yield from _benchmark_peers(executor, core_count)
    yield from map(_benchmark_table_3_3, ("thesis", "default"))

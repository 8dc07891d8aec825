"""Vision and memory training, inference latency, start-up time, and the encoders' FLOP rate."""

import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from mindseye.bench import Measurement
from mindseye.bench.default_agent import DEFAULT_SETTINGS
from mindseye.bench.timing import measure_call_rate
from mindseye.config.settings import Settings
from mindseye.envs.defaults import resolve_settings
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.racing.env import BatchedRacingEnv
from mindseye.models.compiled_agent import compile_agent
from mindseye.models.precision import has_bfloat16
from mindseye.rollout.devices import CPU
from mindseye.rollout.results import Trajectory
from mindseye.training.factories import create_agent
from mindseye.training.memory_trainer import MemoryTrainer
from mindseye.training.vision_stage import VisionStage

_RACING_CONFIG = EnvConfig("racing")
_DECISIONS_PER_LAP = 340
_MATRIX_SIZE = 1024


def _benchmark_vision_training(core_count: int, batch_size: int) -> Measurement:
    with ThreadPoolExecutor(core_count) as executor:
        stage = VisionStage(replace(DEFAULT_SETTINGS, vision_batch=batch_size), BatchedRacingEnv(), executor)
        steps = count()
        scene_rate = batch_size * measure_call_rate(lambda: stage.train_step(next(steps)), min_seconds=3)
    return Measurement(f"GQN training, batches of {batch_size}, {core_count} cores", "scenes/s", scene_rate)


def _benchmark_memory_training(batch_size: int) -> Measurement:
    settings = Settings(memory_batch=batch_size, memory_updates=1)
    memory = create_agent(_RACING_CONFIG, settings).memory
    assert memory
    trainer = MemoryTrainer(settings, memory)
    rng = np.random.default_rng(0)
    latents = rng.normal(size=(_DECISIONS_PER_LAP, settings.latents))
    actions = rng.normal(size=(_DECISIONS_PER_LAP, 2))
    rewards = rng.normal(size=_DECISIONS_PER_LAP)
    trainer.add_trajectories([Trajectory(latents, actions, rewards)])
    decision_rate = batch_size * _DECISIONS_PER_LAP * measure_call_rate(partial(trainer.train_generation, 0))
    return Measurement(f"memory training, batches of {batch_size} laps, 1 core", "decisions/s", decision_rate)


def _benchmark_action_latency(preset: str) -> Measurement:
    agent = create_agent(_RACING_CONFIG, resolve_settings("racing", preset, {"repeat": 1}))
    call_rate = measure_call_rate(partial(agent.act, np.zeros((96, 96, 3), np.uint8)))
    return Measurement(f"agent.act, {preset} networks", "ms a decision", 1000 / call_rate)


def _measure_peak_flop_rate(dtype: torch.dtype) -> float:
    """Return the FLOP/s of a large matrix product, as `mm` or as a 1x1 convolution, which is faster on some CPUs."""
    matrix = torch.randn(_MATRIX_SIZE, _MATRIX_SIZE, dtype=dtype)
    image = matrix.view(1, 32, 32, -1).permute(0, 3, 1, 2)
    products = partial(torch.mm, matrix, matrix), partial(torch.conv2d, image, matrix[..., None, None])
    return 2 * _MATRIX_SIZE**3 * max(measure_call_rate(product, min_seconds=0.4) for product in products)


@torch.inference_mode()
def _benchmark_encoder(preset: str, vision: str, bfloat16: bool) -> Measurement:
    agent = create_agent(_RACING_CONFIG, resolve_settings("racing", preset, {"vision": vision, "bfloat16": bfloat16}))
    frame_size = agent.architecture.encoder_size
    frames = torch.randint(256, (agent.encoder.batch_size, frame_size, frame_size, 3), dtype=torch.uint8)
    with FlopCounterMode(display=False) as counter:
        agent.encoder(frames)
    noise = agent.create_state(np.arange(len(frames))).noise
    encode_frames = partial(compile_agent(agent).encode_batches, [frames], noise)
    flop_rate = counter.get_total_flops() * measure_call_rate(encode_frames)
    peak_flop_rate = _measure_peak_flop_rate(torch.bfloat16 if bfloat16 else torch.float32)
    workload = f"the {preset} {vision.upper()} encoder, {'bf16' if bfloat16 else 'fp32'}, 1 core"
    return Measurement(workload, "GFLOP/s", flop_rate / 1e9, "a large matrix product", peak_flop_rate / 1e9)


def _benchmark_startup() -> Measurement:
    run_help = partial(subprocess.run, [sys.executable, "-m", "mindseye", "--help"], capture_output=True, check=True)
    return Measurement("mindseye --help", "s", 1 / measure_call_rate(run_help))


def run_benchmarks(core_count: int) -> Iterator[Measurement]:
    for batch_factor in (1, 10):
        yield _benchmark_vision_training(core_count, batch_factor * DEFAULT_SETTINGS.vision_batch)
        yield _benchmark_memory_training(batch_factor * Settings.memory_batch)
    yield from map(_benchmark_action_latency, ("default", "thesis"))
    yield _benchmark_encoder("default", "gqn", bfloat16=False)
    for bfloat16 in sorted({False, has_bfloat16(CPU)}):
        yield from (_benchmark_encoder("thesis", vision, bfloat16) for vision in ("gqn", "vae"))
    yield _benchmark_startup()

"""The rollout loop, the renderers and vision training on a CUDA GPU."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import numpy as np
import torch

from mindseye.bench import Measurement
from mindseye.bench.default_agent import DEFAULT_SETTINGS, load_trained_agent
from mindseye.bench.timing import Timer
from mindseye.bench.training import FineTuningSearch
from mindseye.config.compute import ComputeOptions
from mindseye.config.settings import FRAME_SIZE, Settings
from mindseye.envs.defaults import resolve_settings
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.registry import create_cuda_simulator
from mindseye.errors import MindseyeError
from mindseye.log import logger
from mindseye.models.agent import Agent
from mindseye.rollout.devices import CUDA, choose_devices
from mindseye.rollout.encoded_env import CudaEncodedEnv
from mindseye.rollout.loop import run_rollout
from mindseye.rollout.workers import open_worker_pool
from mindseye.storage.agent_file import load_agent
from mindseye.training.factories import create_agent
from mindseye.training.memory_trainer import MemoryTrainer
from mindseye.training.vision_stage import VisionStage

_RENDER_BATCH_SIZE = 16_384
_DISTINCT_SEED_COUNT = 1024
_WARM_UP_STEPS = 200  # Passes racing's initial zoom, and distributes the cars along the tracks.


def _measure_gpu_seconds(function: Callable[[], object], repeat_count: int, warm_up_count: int = 1) -> float:
    """Return the mean duration of `function`, including the GPU work that it enqueues."""
    for _ in range(warm_up_count):
        function()
    torch.cuda.synchronize()
    with Timer() as timer:
        for _ in range(repeat_count):
            function()
        torch.cuda.synchronize()
    return timer.seconds / repeat_count


def _benchmark_renderer(agent: Agent, frame_sizes: set[int]) -> Iterator[Measurement]:
    simulator = create_cuda_simulator(agent.env_config, agent.interface, CUDA)
    simulator.host.max_steps = _WARM_UP_STEPS
    controllers = np.tile(agent.weights.numpy(), (_RENDER_BATCH_SIZE, 1))
    seeds = np.arange(_RENDER_BATCH_SIZE) % _DISTINCT_SEED_COUNT
    run_rollout(agent.to(CUDA), CudaEncodedEnv(simulator, agent), controllers, seeds)
    active_mask = torch.ones(_RENDER_BATCH_SIZE, dtype=torch.bool, device=CUDA)
    for frame_size in sorted(frame_sizes):
        seconds = _measure_gpu_seconds(partial(simulator.render_frames, active_mask, frame_size), 20)
        workload = f"GPU renderer, {agent.env_config.env}, {frame_size}x{frame_size}, batches of {_RENDER_BATCH_SIZE}"
        yield Measurement(workload, "frames/s", _RENDER_BATCH_SIZE / seconds)


def _measure_vision_seconds(settings: Settings) -> float:
    """Return the duration of one gradient step."""
    simulator = create_cuda_simulator(EnvConfig("racing"), load_agent("racing-gqn").interface, CUDA)
    with ThreadPoolExecutor(1) as executor:
        stage = VisionStage(settings, simulator, executor, CUDA)
        steps = count()
        return _measure_gpu_seconds(lambda: stage.train_step(next(steps)), 40, warm_up_count=40)


def _benchmark_thesis_preset() -> Iterator[Measurement]:
    """Time a few steps of each stage. The networks are untrained, so every episode runs to the time limit."""
    settings = resolve_settings("racing", "thesis", {})
    vision_seconds = settings.vision_steps * _measure_vision_seconds(settings)
    yield Measurement("GPU, thesis preset, vision stage, projected", "minutes", vision_seconds / 60)
    agent = create_agent(EnvConfig("racing"), settings).to(CUDA)
    env = CudaEncodedEnv(create_cuda_simulator(agent.env_config, agent.interface, CUDA), agent)
    seeds = np.arange(settings.population * settings.trials) % settings.trials
    controllers = np.zeros((len(seeds), agent.controller.size), np.float32)
    assert agent.memory
    trainer = MemoryTrainer(settings, agent.memory)
    trainer.add_trajectories(run_rollout(agent, env, controllers, seeds, record=True).trajectories)
    rollout_count = settings.generations + settings.generations // settings.validate_every
    rollout_seconds = _measure_gpu_seconds(partial(run_rollout, agent, env, controllers, seeds), 1, warm_up_count=0)
    search_seconds = rollout_count * rollout_seconds
    search_seconds += settings.memory_generations * _measure_gpu_seconds(partial(trainer.train_generation, 0), 2)
    yield Measurement("GPU, thesis preset, search, projected", "minutes", search_seconds / 60)


def run_benchmarks(core_count: int) -> Iterator[Measurement]:
    compute = ComputeOptions(1, "cuda", simulate_on_gpu=True)
    try:
        devices = choose_devices(compute, "racing")
    except MindseyeError as error:
        logger.info("Skipped the gpu group: %s", error)
        return
    logger.info("GPU: %s", torch.cuda.get_device_name())
    with open_worker_pool(compute, devices) as pool:
        for population, trial_count in ((DEFAULT_SETTINGS.population, DEFAULT_SETTINGS.trials), (128, 16), (128, 128)):
            search = FineTuningSearch(pool, population)
            search.run_generation(trial_count)
            decision_rate = search.measure_frame_rate(trial_count) / DEFAULT_SETTINGS.repeat
            workload = f"GPU search, generations of {population * trial_count} episodes"
            yield Measurement(workload, "decisions/s", decision_rate)
    yield from _benchmark_renderer(load_trained_agent(), {DEFAULT_SETTINGS.encoder_size, FRAME_SIZE})
    yield from _benchmark_renderer(load_agent("maze-gqn"), {FRAME_SIZE})
    scene_rate = DEFAULT_SETTINGS.vision_batch / _measure_vision_seconds(DEFAULT_SETTINGS)
    yield Measurement(f"GPU GQN training, batches of {DEFAULT_SETTINGS.vision_batch}", "scenes/s", scene_rate)
    yield from _benchmark_thesis_preset()

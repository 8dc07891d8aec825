"""Executing a run: its stages in order, then the test. The command, the library and studies all use this."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from mindseye.config.compute import ComputeOptions
from mindseye.config.seeds import FIRST_TEST_SEED
from mindseye.config.settings import Settings
from mindseye.envs.batched_env import ViewSampler
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.registry import create_batched_env, create_cuda_simulator, describe_env
from mindseye.errors import MindseyeError
from mindseye.log import logger
from mindseye.models.agent import Agent
from mindseye.rollout.devices import CPU, choose_devices, describe_devices
from mindseye.rollout.evaluation import score_agent
from mindseye.rollout.runner import RolloutRunner
from mindseye.rollout.shard_cache import ShardCache
from mindseye.rollout.video import submit_episode_video
from mindseye.rollout.workers import WorkerPool, open_worker_pool
from mindseye.storage.agent_file import load_agent
from mindseye.storage.files import write_atomically
from mindseye.storage.run_directory import SCORE_FILE, VIDEO_FILE, RunDirectory
from mindseye.training.dream_stage import DreamStage
from mindseye.training.factories import create_agent, create_checked_env, create_view_sampler, get_training_env_config
from mindseye.training.online_vision_stage import OnlineVisionStage
from mindseye.training.plan import RunPlan
from mindseye.training.search_stage import SearchStage
from mindseye.training.stage_runner import StageRunner
from mindseye.training.vision_diagnostics import check_latents_vary, describe_diagnostics
from mindseye.training.vision_stage import BaseVisionStage, VisionStage, load_vision

if TYPE_CHECKING:
    from mindseye.envs.cuda import CudaSimulator


def execute_run(plan: RunPlan, compute: ComputeOptions, only_vision: bool = False) -> dict[str, Any]:
    """Start or resume the run, and return its test score, or {} if `only_vision` stops it after the first stage.

    Raises `MindseyeError`, before anything is written, if the run directory, environment or device is unusable.
    """
    run_directory = plan.run_directory
    env_config = plan.env_config
    settings = plan.settings
    run_directory.check_resumable(env_config, settings)
    if run_directory.find_missing_checkpoint():  # The run is finished, or the check would have failed.
        return run_directory.read_score()
    agent = create_agent(env_config, settings, plan.vision_model)
    vision_env = plan.vision_from.read_manifest().env_config.env if plan.vision_from else None
    notices = _describe_run(plan, agent, vision_env)
    if compute.workers != 1 or compute.cluster:
        _check_picklable(env_config, agent.vision_model)
    devices = choose_devices(compute, env_config.env, settings)
    with (
        open_worker_pool(compute, devices) as pool,
        run_directory.acquire_lock(env_config, settings, plan.preset, plan.overrides, vision_env),
    ):
        for notice in [*notices, describe_devices(devices, pool.workers, compute.cluster)]:
            logger.info(notice)
        shard_cache = ShardCache(run_directory.path)
        pool = pool._replace(shard_cache=shard_cache)
        if plan.vision_from and not run_directory.has_vision():
            run_directory.copy_vision(plan.vision_from)
        run_stages(agent, env_config, settings, run_directory, pool, only_vision)
        if only_vision:
            return {}
        score = _run_test(plan, pool)
        shard_cache.clear()
    return score


def _describe_run(plan: RunPlan, agent: Agent, vision_env: str | None) -> list[str]:
    env_config = plan.env_config
    run_directory = plan.run_directory
    env = create_checked_env(env_config, plan.settings, agent.interface)
    notices = [describe_env(env_config, agent.interface, env)]
    if run_directory.load_config():
        values = "".join(f", {name}={getattr(plan.settings, name)}" for name in sorted(plan.overrides))
        notices.append(
            f"Resuming {run_directory.path} with its stored settings: preset={plan.preset or 'default'}{values}"
        )
    if plan.vision_from and vision_env != env_config.env:
        notices.append(
            f"The vision model from {plan.vision_from.path} was trained in {vision_env}, not in {env_config.env}"
        )
    return notices


def _check_picklable(*values: object) -> None:
    try:
        pickle.dumps(values)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise MindseyeError(f"env or vision_model cannot be sent to workers ({error}); use workers=1") from None


def _run_test(plan: RunPlan, pool: WorkerPool) -> dict[str, Any]:
    """Write the saved agent's score and its video of the first test episode, and return the score."""
    run_directory = plan.run_directory
    agent = load_agent(run_directory.path, plan.vision_model)
    video_future = submit_episode_video(agent, plan.env_config, FIRST_TEST_SEED, pool)
    if run_directory.is_scored(plan.settings):  # Saving another agent deletes the score.
        score = run_directory.read_score()
    else:
        score = score_agent(agent, plan.env_config, FIRST_TEST_SEED + np.arange(plan.settings.test_episodes), pool)
    video_bytes, _ = video_future.result()
    write_atomically(run_directory.path / VIDEO_FILE, video_bytes)
    run_directory.write_json(SCORE_FILE, score)
    return score


def run_stages(
    agent: Agent,
    env_config: EnvConfig,
    settings: Settings,
    run_directory: RunDirectory,
    pool: WorkerPool,
    only_vision: bool = False,
) -> None:
    """Train a new `agent`, resuming from any checkpoints in the locked `run_directory`, and save the best agent."""
    stage_runner = StageRunner(run_directory, pool)
    rollout_runner = RolloutRunner(pool, get_training_env_config(env_config, settings), settings.shard_episodes)
    search_class = DreamStage if settings.dream else SearchStage
    search = search_class(settings, agent.to(pool.training_device), rollout_runner)
    stage_runner.load_state(search)
    if not only_vision and search.completed_steps < search.total_steps:
        rollout_runner.warm_up(agent, search.optimizer.count_episodes(settings.generations) // settings.generations)
    if not run_directory.has_vision():
        _train_vision(agent, env_config, settings, run_directory, stage_runner, search, pool)
    if not only_vision:
        _check_vision_before_search(run_directory, settings)
        agent.encoder.load_state_dict(load_vision(run_directory, agent.vision_model).encoder.state_dict())
        stage_runner.run_until(search, search.total_steps)
        # Lowering `generations` to the number already completed ends the search between two validations.
        stage_runner.add_missing_metric(search, "validation", search.validate)


def _check_vision_before_search(run_directory: RunDirectory, settings: Settings) -> None:
    """Raise `MindseyeError` if z does not vary with the frame, unless the search already has a checkpoint."""
    if not run_directory.get_checkpoint_path("search").exists():
        check_latents_vary(_load_last_vision_metrics(run_directory), settings)


def _load_last_vision_metrics(run_directory: RunDirectory) -> dict[str, Any]:
    checkpoint = run_directory.load_checkpoint("vision")
    assert checkpoint
    return checkpoint["metrics"][-1]


def _train_vision(
    agent: Agent,
    env_config: EnvConfig,
    settings: Settings,
    run_directory: RunDirectory,
    stage_runner: StageRunner,
    search: SearchStage,
    pool: WorkerPool,
) -> None:
    training_env_config = get_training_env_config(env_config, settings)
    with ThreadPoolExecutor(pool.workers) as thread_pool:
        if settings.trains_vision_online:
            env = create_batched_env(training_env_config, agent.interface)
            vision: BaseVisionStage = OnlineVisionStage(
                settings, env, thread_pool, agent, search.optimizer.get_latest_controllers
            )
        else:
            view_sampler: ViewSampler | CudaSimulator
            if pool.rollout_device == CPU:
                view_sampler = create_view_sampler(env_config, settings, agent.interface)
            else:
                view_sampler = create_cuda_simulator(training_env_config, agent.interface, pool.rollout_device)
            vision = VisionStage(settings, view_sampler, thread_pool, pool.training_device, agent.vision_model)
        vision.save_reconstructions = run_directory.save_reconstructions
        stage_runner.load_state(vision)
        for round_index, end_step in enumerate(vision.round_end_steps):
            if round_index:  # Rounds end within `memory_generations`, while the memory can adapt to a new encoder.
                _check_vision_before_search(run_directory, settings)
                stage_runner.run_until(search, settings.memory_generations * round_index // len(vision.round_end_steps))
            if vision.completed_steps < end_step:
                vision.prepare_round()  # It may show progress, which cannot nest in that of `run_until`.
            stage_runner.run_until(vision, end_step)
    logger.info(describe_diagnostics(_load_last_vision_metrics(run_directory), settings))

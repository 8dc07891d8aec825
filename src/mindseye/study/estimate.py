"""Estimating the remaining time of a run on one core, by timing a few of its steps."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from mindseye.config.settings import Settings
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.registry import create_batched_env
from mindseye.models.actor_critic import ActorCritic
from mindseye.models.agent import Agent
from mindseye.models.compiled_agent import compile_agent
from mindseye.optimizers.cmaes import compute_trial_counts, is_scouting_due
from mindseye.optimizers.ppo_network import PPONetwork
from mindseye.rollout.dream_env import DreamEnv, compute_dream_start_states
from mindseye.rollout.dream_runner import DREAMS_PER_SHARD
from mindseye.rollout.encoded_env import EncodedEnv
from mindseye.rollout.loop import run_rollout
from mindseye.rollout.results import BPTT_LENGTH, Trajectory
from mindseye.training.factories import create_agent, create_view_sampler
from mindseye.training.memory_trainer import compute_memory_loss
from mindseye.training.search_stage import is_validation_due
from mindseye.training.vision_stage import VisionStage

_TIMED_STEP_COUNT = 4


class _SearchTimings(NamedTuple):
    """The seconds for one real episode, one dream and one gradient update of the memory."""

    episode: float
    dream: float
    update: float


def _measure_call_seconds(function: Callable[[], object], call_count: int) -> float:
    function()  # The warmup call compiles the kernels.
    start_time = time.perf_counter()
    for _ in range(call_count):
        function()
    return (time.perf_counter() - start_time) / call_count


def estimate_vision_seconds(env_config: EnvConfig, settings: Settings, completed_steps: int) -> float:
    """Return the seconds for the vision steps after `completed_steps`."""
    step_seconds = _measure_vision_step_seconds(env_config, replace(settings, seed=0))
    return (settings.vision_steps - completed_steps) * step_seconds


@cache
def _measure_vision_step_seconds(env_config: EnvConfig, settings: Settings) -> float:
    interface = create_agent(env_config, settings).interface
    view_sampler = create_view_sampler(env_config, replace(settings, replay_frames=16), interface)
    with ThreadPoolExecutor(1) as thread_pool:
        stage = VisionStage(settings, view_sampler, thread_pool)
        steps = iter(range(_TIMED_STEP_COUNT + 1))
        return _measure_call_seconds(lambda: stage.train_step(next(steps)), _TIMED_STEP_COUNT)


def estimate_search_seconds(env_config: EnvConfig, settings: Settings, completed_steps: int) -> float:
    """Return the seconds for the generations after `completed_steps` and the test, if no episode ends early."""
    timings = _measure_search_timings(env_config, replace(settings, seed=0))
    generations = np.arange(completed_steps, settings.generations)
    generation_counts = range(completed_steps + 1, settings.generations + 1)
    if settings.optimizer == "ppo":
        trial_count = settings.ppo_episodes * len(generations)
        initial_count = real_count = settings.real_episodes if settings.dream else settings.ppo_episodes
        update_seconds = trial_count * _measure_ppo_update_seconds(env_config, replace(settings, seed=0))
    else:
        trial_count = settings.population * compute_trial_counts(settings, generations).sum()
        trial_count += settings.scout_episodes * sum(is_scouting_due(settings, count) for count in generation_counts)
        initial_count = settings.pool * (1 if settings.dream else settings.first_trials)
        real_count = settings.population
        update_seconds = 0.0
    trial_count += settings.validation_episodes * sum(is_validation_due(settings, count) for count in generation_counts)
    episode_count = 0 if completed_steps else initial_count
    if settings.dream:
        episode_count += real_count * (generations % settings.real_every == 0).sum()
        dream_count = trial_count
    else:
        episode_count += trial_count
        dream_count = 0
    episode_count += settings.test_episodes
    update_seconds += timings.update * settings.memory_updates * (generations < settings.memory_generations).sum()
    return float(episode_count * timings.episode + dream_count * timings.dream + update_seconds)


@cache
def _measure_ppo_update_seconds(env_config: EnvConfig, settings: Settings) -> float:
    """Return the seconds of PPO's forward and backward passes for the decisions of one episode or dream."""
    agent = create_agent(env_config, settings)
    assert isinstance(agent.controller, ActorCritic)
    network = PPONetwork(agent.controller, agent.interface.action_prior)
    inputs = torch.zeros(BPTT_LENGTH, -(-settings.ppo_batch_size // BPTT_LENGTH), agent.input_size)
    lstm_states = torch.zeros(inputs.shape[1], 2 * agent.controller.lstm_size)
    seconds = _measure_call_seconds(lambda: network(inputs, lstm_states).sum().backward(), _TIMED_STEP_COUNT)
    length = EncodedEnv(create_batched_env(env_config, agent.interface), agent).max_decisions
    return (
        seconds * settings.ppo_epochs * (settings.dream_length if settings.dream else length) / inputs[..., 0].numel()
    )


@cache
def _measure_search_timings(env_config: EnvConfig, settings: Settings) -> _SearchTimings:
    agent = create_agent(env_config, settings)
    compiled_agent = compile_agent(agent)
    env = EncodedEnv(create_batched_env(env_config, agent.interface), compiled_agent)
    episode_count = settings.ppo_episodes if settings.optimizer == "ppo" else settings.population * settings.trials
    env_indices = torch.arange(min(episode_count, settings.shard_episodes))
    state = env.reset(env_indices.numpy() % settings.trials)
    weights = agent.weights[None]
    active_mask = torch.ones_like(env_indices, dtype=torch.bool)
    length = env.max_decisions

    @torch.inference_mode()
    def run_decision() -> None:
        latents = env.observe(env_indices, active_mask, state.noise)
        env.step(env_indices, active_mask, compiled_agent.compute_action(latents, state, weights))

    trajectory = Trajectory(
        np.ones((length, settings.latents)), np.ones((length, agent.interface.action_size)), np.ones(length)
    )
    dream_seconds = _measure_dream_seconds(agent, trajectory, settings.dream_length) if settings.dream else 0.0
    update_seconds = 0.0
    if memory := agent.memory:
        batch = [trajectory.get_window(0, settings.memory_window or length)] * settings.memory_batch
        rng = np.random.default_rng(0)
        update_seconds = _measure_call_seconds(lambda: compute_memory_loss(memory, batch, settings, rng).backward(), 1)
    episode_seconds = length * _measure_call_seconds(run_decision, _TIMED_STEP_COUNT) / len(env_indices)
    return _SearchTimings(episode_seconds, dream_seconds, update_seconds)


def _measure_dream_seconds(agent: Agent, trajectory: Trajectory, dream_length: int) -> float:
    start_states = compute_dream_start_states(agent, [(trajectory, 0)], dream_length)
    compiled_agent = compile_agent(agent)
    env = DreamEnv(compiled_agent, start_states)
    seeds = np.zeros(DREAMS_PER_SHARD, int)
    controllers = compiled_agent.weights.numpy()[None]
    return _measure_call_seconds(lambda: run_rollout(compiled_agent, env, controllers, seeds), 1) / DREAMS_PER_SHARD

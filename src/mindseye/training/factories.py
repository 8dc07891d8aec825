"""Creating the agent, the environment and the view sampler of a run."""

from dataclasses import replace

import numpy as np
import torch

from mindseye.config.seeds import Stream, create_rng
from mindseye.config.settings import Settings
from mindseye.envs.agent_interface import AgentInterface
from mindseye.envs.batched_env import BatchedEnv, ViewSampler
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.registry import build_interface, create_batched_env, get_definition
from mindseye.errors import MindseyeError
from mindseye.models.agent import Agent
from mindseye.models.seeding import build_seeded_module
from mindseye.models.vision import VisionFactory
from mindseye.training.frame_replay import FrameReplayBuffer, check_poses, collect_random_frames
from mindseye.training.vision_stage import build_vision

_MAX_WEIGHT_COUNT = 100_000_000
_MAX_ACTIVATION_COUNT = 1_000_000_000
_MAX_HISTORY_SIZE = 500_000_000  # In floats. The search checkpoint stores every candidate.


def create_agent(env_config: EnvConfig, settings: Settings, vision_factory: VisionFactory | None = None) -> Agent:
    """Return an untrained agent, with weights seeded from `settings.seed`.

    Raises `MindseyeError` if the weights, a vision step's activations or the search history would be too large.
    """
    interface = build_interface(env_config, settings)
    with torch.device("meta"):  # Counts the weights without allocating them.
        agent = Agent(env_config, interface, settings, vision_factory)
        vision = build_vision(settings, vision_factory)
    weight_count = sum(parameter.numel() for module in (agent, vision) for parameter in module.parameters())
    if weight_count > _MAX_WEIGHT_COUNT:
        raise MindseyeError(f"the networks have {weight_count:,} weights; the limit is {_MAX_WEIGHT_COUNT:,}")
    activation_count = settings.vision_batch * vision.count_scene_activations()
    if activation_count > _MAX_ACTIVATION_COUNT:
        raise MindseyeError(
            f"a vision step has about {activation_count:,} activations; the limit is {_MAX_ACTIVATION_COUNT:,}, "
            f"so lower vision_batch={settings.vision_batch} or the channel counts, or raise conv_strides"
        )
    history_size = agent.controller.size * (settings.population * settings.generations + settings.pool)
    if settings.optimizer == "cmaes" and history_size > _MAX_HISTORY_SIZE:
        raise MindseyeError(
            f"the search history (controller weights times population times generations) has {history_size:,} values; "
            f"the limit is {_MAX_HISTORY_SIZE:,}"
        )
    rng = create_rng(settings.seed, Stream.MEMORY_INIT)
    return build_seeded_module(lambda: Agent(env_config, interface, settings, vision_factory), rng)


def get_training_env_config(env_config: EnvConfig, settings: Settings) -> EnvConfig:
    """Return the environment of the training episodes."""
    training_config = get_definition(env_config.env).get_training_config(env_config, settings)
    return replace(training_config, generated_share=settings.generated_share)


def create_checked_env(env_config: EnvConfig, settings: Settings, interface: AgentInterface) -> BatchedEnv:
    """Create the environment. Raises `MindseyeError` if that fails, or if it lacks the poses that `settings` need."""
    env = create_batched_env(env_config, interface)
    if not isinstance(env, ViewSampler) and settings.vision == "gqn":
        env.reset(np.array([0]))
        check_poses(env.get_poses(np.zeros(1, int)), settings)
    return env


def create_view_sampler(env_config: EnvConfig, settings: Settings, interface: AgentInterface) -> ViewSampler:
    """Return the training environment if it samples views, or else a replay buffer of its random episodes."""
    env = create_batched_env(get_training_env_config(env_config, settings), interface)
    if isinstance(env, ViewSampler):
        return env
    return FrameReplayBuffer(collect_random_frames(env, interface, settings), env, interface, settings)

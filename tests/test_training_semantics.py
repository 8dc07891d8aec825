"""Training behaves as its settings specify."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import toy_envs
from conftest import MINIMAL_SETTINGS

import mindseye
from mindseye.envs.defaults import resolve_settings
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.registry import create_batched_env
from mindseye.envs.selection import EnvSelection
from mindseye.models.encoder import Encoder
from mindseye.models.vision import VisionModel
from mindseye.rollout.results import Trajectory
from mindseye.training import memory_trainer
from mindseye.training.factories import create_agent
from mindseye.training.online_vision_stage import OnlineVisionStage
from mindseye.training.vision_stage import build_vision


def create_trajectory(length, reward=1.0):
    return Trajectory(np.ones((length, 32), np.float32), np.ones((length, 2), np.float32), np.full(length, reward))


def test_replay_sample_covers_every_trial():
    settings = resolve_settings("maze", "default", {"optimizer": "cmaes"})
    trainer = memory_trainer.MemoryTrainer(settings, create_agent(EnvConfig("maze"), settings).memory)
    trainer.add_trajectories([create_trajectory(4, trial) for _ in range(64) for trial in range(12)])
    assert len(trainer.replay) == 64 and len({each.rewards[0] for each in trainer.replay}) == 12


def test_reward_rate_ignores_padding():
    memory = create_agent(EnvConfig("racing"), resolve_settings("racing", "default", {})).memory
    batch = memory_trainer._Batch(memory, [create_trajectory(5), create_trajectory(20)], delta=1, horizon=8)
    assert (batch.target_rewards[batch.valid_mask] == 1).all()


@pytest.mark.parametrize(
    ("preset", "overrides"), [("default", {"generations": 100}), ("default", {}), ("smoke", {}), ("dream", {})]
)
def test_maze_search_reads_memory_and_counts_penalties(preset, overrides):
    settings = resolve_settings("maze", preset, overrides | {"optimizer": "cmaes"})
    assert settings.lenient_generations < settings.generations
    assert settings.read_unfrozen_memory or settings.memory_generations < settings.generations


def test_dream_trains_reward_head_with_zero_reward_weight():
    settings = resolve_settings("racing", "dream", {"reward_weight": 0})
    memory = create_agent(EnvConfig("racing"), settings).memory
    memory_trainer.compute_memory_loss(memory, [create_trajectory(9)], settings, np.random.default_rng(0)).backward()
    assert memory.outcome[-1].weight.grad.any()


def test_pose_and_action_scales_are_fixed_across_rounds_and_resume():
    env_config = EnvSelection(toy_envs.create_maze_with_poses).resolve()
    overrides = {
        "vision": "gqn",
        "poses": "estimated",
        "vision_rounds": 2,
        "memory_generations": 2,
        "replay_frames": 40,
    }
    settings = resolve_settings(env_config.env, "default", MINIMAL_SETTINGS | overrides | {"whiten_latents": True})
    agent = create_agent(env_config, settings)
    controllers = np.zeros((1, agent.controller.size), np.float32)
    controllers[:, -2:] = np.arctanh(0.25)
    with ThreadPoolExecutor(1) as executor:
        env = create_batched_env(env_config, agent.interface)
        original_stage, resumed_stage = (
            OnlineVisionStage(settings, env, executor, agent, lambda: controllers) for _ in range(2)
        )
        original_stage.run_iteration()
        resumed_stage.load_state(original_stage.get_state())
        resumed_stage.completed_steps = original_stage.completed_steps
        resumed_stage.run_iteration()
    assert resumed_stage._replay_buffer.pose_scale == original_stage._replay_buffer.pose_scale != 1
    np.testing.assert_allclose(
        np.diff(resumed_stage._replay_buffer.cumulative_actions, axis=0), [[0.25, 0.25, 1]] * 39, atol=1e-6
    )


class DropoutEncoder(Encoder):
    def __init__(self, latents):
        super().__init__(latents)
        self.frozen = torch.nn.Linear(3, 8).requires_grad_(False)
        self.layers = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, latents))

    def forward(self, frames):
        return self.layers(self.frozen(frames[:, 0, 0] / 255))


class DropoutModel(VisionModel):
    def __init__(self, latents):
        super().__init__()
        self.encoder = DropoutEncoder(latents)

    def forward(self, frames, poses, rng):
        assert self.encoder.training
        return self.encoder(frames[:, 0]).square().sum(), torch.zeros(())


def test_custom_model_may_have_frozen_layers_and_acts_in_evaluation_mode(tmp_path):
    settings = MINIMAL_SETTINGS | {"vision_batch": 8, "whiten_latents": True}
    agent = mindseye.train("BrightHalf-v0", tmp_path, vision_model=DropoutModel, workers=1, **settings)
    frames = np.full((2, 20, 30, 3), 255, np.uint8)
    torch.testing.assert_close(agent.encode(frames), agent.encode(frames[:1]).expand(2, -1))
    assert not mindseye.load_vision(tmp_path, DropoutModel).training


def test_vae_reports_true_kl_and_has_no_gradient_below_free_nats():
    model = build_vision(resolve_settings("racing", "default", {"vision": "vae"}))
    frames = torch.zeros(1, 1, 64, 64, 3, dtype=torch.uint8)
    mean, log_variance = model.encoder(frames[:, 0]).chunk(2, 1)
    posterior = torch.distributions.Normal(mean, (0.5 * log_variance).exp())
    expected = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1)).sum()
    kl = model(frames, None, torch.Generator())[1]
    torch.testing.assert_close(kl, expected)
    assert kl < 16 and not torch.autograd.grad(kl, model.encoder.output.bias)[0].any()


def test_default_preset_halves_frames_only_if_encoder_supports_it():
    encoder_sizes = [
        resolve_settings(env_name, preset, overrides).encoder_size
        for env_name, preset, overrides in [
            ("racing", "default", {}),
            ("racing", "thesis", {}),
            ("racing", "default", {"conv_kernels": (5, 3)}),
            ("racing", "default", {"vision": "custom"}),
            ("racing", "default", {"vision": "vae"}),
            ("racing", "default", {"pool_channels": 8}),
            ("maze", "default", {"optimizer": "cmaes"}),
            ("maze", "default", {}),
        ]
    ]
    assert encoder_sizes == [32, 64, 64, 64, 64, 64, 64, 32]

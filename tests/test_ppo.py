"""PPO: its losses against Stable-Baselines3's, its networks, learning, resuming and settings."""

import json

import gymnasium
import numpy as np
import pytest
import torch
import toy_envs
from conftest import MINIMAL_SETTINGS, get_cli_error
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer

import mindseye
from mindseye.config.compute import ComputeOptions
from mindseye.config.settings import OPTIMIZER_SETTING_NAMES
from mindseye.envs.defaults import resolve_settings
from mindseye.envs.env_config import EnvConfig
from mindseye.optimizers.ppo import PPOOptimizer
from mindseye.optimizers.ppo_loss import (
    PPOBatch,
    compute_log_probabilities,
    compute_ppo_losses,
    compute_value_targets,
)
from mindseye.rollout.devices import Devices
from mindseye.rollout.runner import RolloutRunner, gather_results
from mindseye.rollout.workers import open_worker_pool
from mindseye.storage.run_directory import RunDirectory
from mindseye.training.factories import create_agent
from mindseye.training.search_stage import SearchStage

PPO_SETTINGS = {
    name: value for name, value in MINIMAL_SETTINGS.items() if name not in OPTIMIZER_SETTING_NAMES["cmaes"]
} | {"ppo_episodes": 6, "ppo_batch_size": 64, "policy_hidden": 16, "policy_lstm_size": 8, "ramp_generations": 4}


@pytest.fixture(scope="module")
def maze_runner():
    with open_worker_pool(ComputeOptions(1), Devices()) as pool:
        yield RolloutRunner(pool, EnvConfig("maze"), 192)


def compute_targets(rewards, values, discount, gae_lambda, can_stop=False):
    targets = np.empty(len(rewards), np.float32)
    compute_value_targets(np.float32(rewards), np.float32(values), discount, gae_lambda, can_stop, targets)
    return targets


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_losses_match_stable_baselines(env_id):
    model = PPO("MlpPolicy", env_id, learning_rate=0, n_steps=64, batch_size=64, n_epochs=1, seed=0, device="cpu")
    model.learn(64)
    with torch.no_grad():  # Another policy than the one that collected the batch, so that ratios are clipped.
        model.policy.action_net.weight += 0.3 * torch.randn_like(model.policy.action_net.weight)
    model.train()
    data = next(model.rollout_buffer.get())
    distribution = model.policy.get_distribution(data.observations).distribution
    if env_id == "CartPole-v1":
        distributions, action_std, constant = distribution.logits, None, 0
        samples = torch.nn.functional.one_hot(data.actions[:, 0].long(), 2).float()
    else:
        distributions, action_std, constant = distribution.mean, 1.0, 0.5 * np.log(2 * np.pi)
        samples = data.actions
    advantages = (data.advantages - data.advantages.mean()) / (data.advantages.std() + 1e-8)
    batch = PPOBatch(data.observations, samples, data.old_log_prob + constant, advantages, data.returns)
    outputs = torch.cat([model.policy.predict_values(data.observations), distributions], 1)
    losses = compute_ppo_losses(outputs, batch, action_std, 0.2)
    expected = model.logger.name_to_value
    assert 0 < expected["train/clip_fraction"] < 1
    assert losses.clip_fraction.item() == pytest.approx(expected["train/clip_fraction"])
    assert losses.policy_loss.item() == pytest.approx(expected["train/policy_gradient_loss"], abs=1e-5)
    assert losses.value_loss.item() == pytest.approx(expected["train/value_loss"], rel=1e-5)
    if action_std is None:
        assert losses.entropy.item() == pytest.approx(-expected["train/entropy_loss"], rel=1e-5)


@pytest.mark.parametrize("terminated", [False, True])
def test_value_targets_match_stable_baselines(terminated):
    rewards, values = np.random.default_rng(0).normal(size=(2, 21)).astype(np.float32)
    space = gymnasium.spaces.Discrete(2)
    buffer = RolloutBuffer(20, space, space, "cpu", gae_lambda=0.8, gamma=0.9)
    buffer.rewards[:, 0] = rewards[:-1]
    buffer.values[:, 0] = values[:-1]
    buffer.compute_returns_and_advantage(torch.tensor(values[-1:]), np.array([terminated]))
    values[-1] *= not terminated
    np.testing.assert_allclose(compute_targets(rewards[:-1], values, 0.9, 0.8), buffer.returns[:, 0], atol=1e-5)


def test_value_targets_stop_before_state_with_negative_value():
    targets = compute_targets([1, 1, -5, 2], [3, 3, -1, 4, 0], 1.0, 1.0, can_stop=True)
    assert targets.tolist() == [2, 1, -3, 2]


@pytest.mark.parametrize("lstm_size", [0, 8])
def test_training_network_reproduces_recorded_decisions(maze_runner, lstm_size):
    """This covers the flat weights, the compiled kernels, the folded normalization and the stored LSTM states."""
    settings = resolve_settings("maze", "default", PPO_SETTINGS | {"policy_lstm_size": lstm_size})
    agent = create_agent(maze_runner.env_config, settings)
    optimizer = PPOOptimizer(settings, agent, maze_runner)
    for generation in range(3):
        result = gather_results(maze_runner.submit(agent, *optimizer.ask(generation, np.zeros(())), record=True))
        if generation < 2:
            optimizer.tell(generation, result)
    batch, (rows, lstm_states) = optimizer._create_batch(result, 0.3)
    assert result.decision_counts.max() > 32
    network = optimizer._network
    network.fit_normalization(batch.inputs, 3.0, preserve_outputs=True)
    outputs = (
        network(network.whiten_inputs(batch.inputs[rows.T]), lstm_states, False).transpose(0, 1)[rows >= 0].detach()
    )
    log_probabilities = compute_log_probabilities(outputs[:, 1:], batch.samples, 0.3)
    np.testing.assert_allclose(log_probabilities, batch.log_probabilities, atol=1e-3)
    np.testing.assert_allclose(outputs[:, 0] * network.value_scale, batch.value_targets - batch.advantages, atol=1e-3)


def test_maze_agent_learns_to_explore(maze_runner):
    shipped_agent = mindseye.load("maze-gqn")
    overrides = {"generations": 50, "ppo_episodes": 32, "ppo_batch_size": 256, "policy_lstm_size": 0, "memory_size": 0}
    settings = resolve_settings("maze", "default", overrides | {"initial_turn": 0, "validation_episodes": 64})
    agent = create_agent(maze_runner.env_config, settings)
    agent.encoder.load_state_dict(shipped_agent.encoder.state_dict())
    stage = SearchStage(settings, agent, maze_runner)
    metrics = [stage.run_iteration() for _ in range(settings.generations)]
    assert metrics[0]["mean"] < 0
    assert metrics[-1]["validation"] > 4  # Stopping at once returns 0.


def test_recorded_episode_ends_at_stop_with_full_episode_return(maze_runner):
    agent = mindseye.load("maze-gqn")
    full, recorded = (
        gather_results(maze_runner.submit(agent, agent.weights.numpy()[None], np.arange(12), record=record))
        for record in (False, True)
    )
    assert recorded.decision_counts.min() < full.decision_counts.min() == 375
    assert recorded.returns.tolist() == full.returns.tolist()


@pytest.mark.parametrize("action_type", ["discrete", "asymmetric"])
def test_agent_learns_in_gymnasium_environment(tmp_path, action_type):
    settings = PPO_SETTINGS | {"generations": 12, "ramp_generations": 12, "ppo_episodes": 16, "ppo_epochs": 4}
    settings |= {"whiten_latents": True, "discount": 0.5, "ppo_learning_rate": 0.01, "test_episodes": 8}
    mindseye.train("BrightHalf-v0", tmp_path, env_arguments={"action_type": action_type}, workers=1, **settings)
    assert json.loads((tmp_path / "score.json").read_text())["mean"] > 7.5  # Random actions return 4, and the best 8.


@pytest.mark.parametrize(
    ("env", "overrides"),
    [
        ("maze", {"repeat": 4}),
        (toy_envs.BrightHalfEnv, {"preset": "dream", "optimizer": "ppo", "real_every": 2, "real_episodes": 4}),
    ],
    ids=["maze", "dream"],
)
def test_resumed_run_with_other_worker_count_has_same_weights(tmp_path, env, overrides):
    settings = PPO_SETTINGS | overrides | {"memory_generations": 3, "shard_episodes": 2}
    mindseye.train(env, tmp_path / "whole", workers=1, **settings | {"generations": 4})
    mindseye.train(env, tmp_path / "resumed", workers=1, **settings | {"generations": 2})
    mindseye.train(env, tmp_path / "resumed", workers=2 if env == "maze" else 1, generations=4)
    run_directories = [RunDirectory(tmp_path / name) for name in ("whole", "resumed")]
    expected, actual = (directory.load_checkpoint("search")["state"] for directory in run_directories)
    assert expected["ppo"]["adam"][-1]["step"] > 0
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize(
    ("env_name", "preset", "overrides", "expected"),
    [
        ("maze", "default", {}, "ppo"),
        ("maze", "smoke", {}, "ppo"),
        ("maze", "thesis", {}, "cmaes"),
        ("maze", "default", {"population": 24}, "cmaes"),
        ("racing", "default", {}, "cmaes"),
        ("racing", "default", {"discount": 0.9}, "ppo"),
        ("racing", "default", {"optimizer": "PPO"}, "ppo"),
    ],
)
def test_optimizer_follows_environment_preset_and_settings(env_name, preset, overrides, expected):
    assert resolve_settings(env_name, preset, overrides).optimizer == expected


def test_setting_of_other_optimizer_is_rejected(tmp_path):
    message = get_cli_error("train", "maze", "--out", tmp_path, "--optimizer=ppo", "--sigma=0.3")
    assert "sigma is 0.3, but optimizer=ppo does not use" in message

"""Compiled inference against PyTorch, and results that do not depend on how episodes are split into shards."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from mindseye.envs.defaults import resolve_settings
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.registry import create_batched_env
from mindseye.models.compiled_agent import compile_agent, is_batch_invariant
from mindseye.models.compiled_network import CompiledNetwork, Layer
from mindseye.rollout import loop, recorder
from mindseye.rollout.dream_env import DreamEnv, compute_dream_start_states
from mindseye.rollout.encoded_env import EncodedEnv
from mindseye.rollout.results import RolloutResult
from mindseye.rollout.runner import RolloutRunner
from mindseye.rollout.workers import WorkerPool
from mindseye.training.factories import create_agent

ARCHITECTURES = {
    "default": {},
    "hidden": {"controller_hidden": 9, "encoder_size": 16, "memory_size": 7, "controller_reads_reward": True},
    "prediction": {"controller_input": "z+prediction", "encoder_size": 64, "latents": 5},
    "sampling": {"vision": "vae", "sample_latents": True, "controller_input": "z+prediction", "latents": 7},
    "no dense layers": {"vision": "vae", "encoder_hidden": 0, "memory_action": "current", "conv_padding": False},
}


def build_agent(overrides, env_name="racing", preset="default"):
    agent = create_agent(EnvConfig(env_name), resolve_settings(env_name, preset, overrides))
    rng = torch.Generator().manual_seed(0)
    agent.encoder.whitening.normal_(generator=rng)
    agent.encoder.whitening_mean.normal_(0, 0.1, generator=rng)
    return agent


def sample_controllers(agent, controller_count):
    controllers = np.random.default_rng(0).normal(0, 0.1, (controller_count, agent.controller.size)).astype(np.float32)
    controllers[:, -1] += 0.5
    return controllers[[0] * controller_count] if agent.architecture.optimizer == "ppo" else controllers


def create_encoded_env(agent, max_steps):
    env = create_batched_env(agent.env_config, agent.interface)
    env.max_steps = max_steps
    return EncodedEnv(env, agent)


@pytest.mark.parametrize("seed", range(20))
def test_compiled_network_matches_pytorch_convolutions(seed):
    rng = np.random.default_rng(seed)
    input_shape = tuple(rng.integers([8, 8, 1], [20, 20, 5]).tolist())
    inputs = rng.standard_normal((rng.integers(1, 20), *input_shape), np.float32)
    expected = torch.from_numpy(inputs).permute(0, 3, 1, 2)
    layers = []
    for index in range(rng.integers(3)):
        channels, kernel, stride, padding, relu = rng.integers([1, 1, 1, 0, 0], [40, 4, 3, 1 + 2 * index, 2]).tolist()
        weight = rng.standard_normal((channels, kernel, kernel, expected.shape[1]), np.float32)
        layers.append(Layer(weight, rng.standard_normal(channels, np.float32), bool(relu), stride, padding))
        weight, bias = map(torch.from_numpy, layers[-1][:2])
        expected = functional.conv2d(expected, weight.permute(0, 3, 1, 2), bias, stride, padding)
        expected = expected.relu() if relu else expected
    features = expected.permute(0, 2, 3, 1).flatten(1).numpy()
    weight = rng.standard_normal((rng.integers(1, 40), features.shape[1]), np.float32)
    layers.append(Layer(weight, np.ones(len(weight), np.float32)))
    expected = features @ weight.T + 1
    actual = CompiledNetwork(input_shape, layers)(inputs)
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("overrides", ARCHITECTURES.values(), ids=ARCHITECTURES)
@torch.inference_mode()
def test_compiled_agent_matches_pytorch(overrides):
    agent = build_agent(overrides)
    seeds = np.arange(11)
    frame_size = agent.architecture.encoder_size
    controllers = torch.from_numpy(sample_controllers(agent, len(seeds)))
    frames = torch.randint(
        256, (4, len(seeds), frame_size, frame_size, 3), generator=torch.Generator().manual_seed(0)
    ).byte()
    agent.memory.lstm.bias_ih_l0.mul_(torch.logspace(0, 2, 4 * agent.architecture.memory_size))  # Saturates some gates.
    states = []
    for each in (agent, compile_agent(agent)):
        state = each.create_state(seeds)
        for batch in frames:
            state = each.compute_action(each.encode_batches([batch], state.noise), state, controllers)
        states.append(state[:4])
    torch.testing.assert_close(*states, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("frame_size", [16, 32])
def test_encoder_gives_similar_latents_for_downsampled_and_native_frames(frame_size):
    agent = build_agent({"encoder_size": frame_size})
    env = create_batched_env(agent.env_config, agent.interface)
    env_indices = np.arange(16)
    env.reset(env_indices)
    env.step(env_indices, np.tile([0, 0.5, 0], (len(env_indices), 1)), 100)
    full_size_latents, native_latents = (
        agent.encode_frames(env.render_frames(env_indices, each)) for each in (64, frame_size)
    )
    assert (full_size_latents - native_latents).norm() < 0.15 * (full_size_latents - full_size_latents.mean(0)).norm()


def assert_sharding_invariance(run_episodes, episode_count):
    unsharded_result = run_episodes(np.arange(episode_count))
    sharded_result = RolloutResult.join(
        [run_episodes(part) for part in np.split(np.arange(episode_count), [1, 3, 8, 25])]
    )
    np.testing.assert_equal(sharded_result, unsharded_result)
    return unsharded_result


@pytest.mark.parametrize(
    ("env_name", "overrides"),
    [*(("racing", each) for each in ARCHITECTURES.values()), ("maze", {"optimizer": "cmaes"}), ("maze", {})],
    ids=[*ARCHITECTURES, "maze", "ppo"],
)
def test_rollout_is_bit_identical_for_any_sharding(env_name, overrides):
    agent = compile_agent(build_agent(overrides, env_name))
    controllers = sample_controllers(agent, 60)
    latent_env = create_encoded_env(agent, 80)
    result = assert_sharding_invariance(
        lambda seeds: loop.run_rollout(agent, latent_env, controllers[seeds], seeds, 10, True), len(controllers)
    )
    assert len(set(result.decision_counts)) > 1


def test_dream_rollout_is_bit_identical_for_any_sharding():
    agent = build_agent({}, preset="dream")
    controllers = sample_controllers(agent, 60)
    trajectory = loop.run_rollout(
        agent, create_encoded_env(agent, 80), controllers[:1], np.arange(1), record=True
    ).trajectories[0]
    start_states = compute_dream_start_states(agent, [(trajectory, start) for start in range(7)], 9)
    compiled_agent = compile_agent(agent)
    assert_sharding_invariance(
        lambda episode_indices: loop.run_rollout(
            compiled_agent, DreamEnv(compiled_agent, start_states), controllers[episode_indices], episode_indices % 7
        ),
        len(controllers),
    )


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [({}, [2, 2, 3, 16, 51]), ({"pool_channels": 4}, [16] * 5), ({"bfloat16": True}, [16] * 5)],
)
def test_shard_count_depends_on_worker_count_only_for_batch_invariant_agent(overrides, expected):
    agent = build_agent(overrides)
    shard_counts = []
    for worker_count in (1, 2, 3, 16, 1024):
        shards = RolloutRunner(WorkerPool(None, worker_count), agent.env_config, 192).split_episodes(agent, 304)
        np.testing.assert_array_equal(np.concatenate(shards), np.arange(304))
        shard_counts.append(len(shards))
    assert shard_counts == expected and is_batch_invariant(agent) == (not overrides)


def test_input_moments_match_recorded_inputs_and_recording_buffer_grows(monkeypatch):
    agent = build_agent({"controller_input": "z", "controller_reads_action": False})
    arguments = agent, create_encoded_env(agent, 80), sample_controllers(agent, 5), np.arange(5), 10, True
    result = loop.run_rollout(*arguments)
    inputs = np.pad(np.concatenate([each.latents for each in result.trajectories]), ((0, 0), (0, 1)), constant_values=1)
    np.testing.assert_allclose(result.input_moments / len(inputs), inputs.T @ inputs / len(inputs), atol=0.005)
    monkeypatch.setattr(recorder, "_INITIAL_CAPACITY", 2)
    np.testing.assert_equal(loop.run_rollout(*arguments), result)

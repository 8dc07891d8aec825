"""The GPU paths on a real GPU: `make test-gpu`. test_gpu.py has what can be checked without one."""

import importlib.util

import numpy as np
import pytest
import torch
from conftest import DREAM_FLAGS, ONLINE_VISION_FLAGS, train_tiny_run
from gpu_checks import ACTION_BOUNDS, VECTOR_ENV_VARIANTS, compare_vector_env_with_host, compare_with_host

import mindseye
from mindseye.envs.defaults import resolve_settings
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.registry import create_batched_env, create_cuda_simulator
from mindseye.models.compiled_agent import compile_agent
from mindseye.rollout import loop
from mindseye.rollout.devices import CUDA
from mindseye.rollout.encoded_env import CudaEncodedEnv, EncodedEnv
from mindseye.training.factories import create_agent

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and importlib.util.find_spec("numba_cuda")),
    reason="requires a CUDA GPU and the gpu extra",
)


def run_on_gpu(agent, seeds, *options):
    controllers = np.tile(agent.weights.numpy(force=True), (len(seeds), 1))
    env = CudaEncodedEnv(create_cuda_simulator(agent.env_config, agent.interface, CUDA), agent.to(CUDA))
    return loop.run_rollout(agent, env, controllers, seeds, *options)


@pytest.mark.parametrize("env_name", ACTION_BOUNDS)
def test_kernels_match_cpu_simulators(env_name):
    compare_with_host(env_name, CUDA, episode_count=100, step_count=40)


@pytest.mark.parametrize(("env_id", "options"), VECTOR_ENV_VARIANTS)
def test_vector_env_matches_cpu(env_id, options):
    compare_vector_env_with_host(env_id, options, CUDA, env_count=100)


@pytest.mark.parametrize(("name", "tolerance"), [("racing-gqn", 1.5), ("maze-gqn", 2.5)])
def test_shipped_agent_score_matches_cpu(name, tolerance):
    expected = mindseye.evaluate(name, episodes=400, workers=1, device="cpu")
    actual = mindseye.evaluate(name, episodes=400, workers=1, device="cuda")
    assert actual["mean"] == pytest.approx(expected["mean"], abs=tolerance)
    assert actual.keys() == expected.keys()


def test_recorded_trajectories_and_timeout_penalties_match_cpu():
    agent = mindseye.load("racing-gqn")
    seeds = np.arange(8)
    agent.weights.zero_()
    agent.weights[-1] = 0.2  # Drive straight, so that the cars leave the road at different steps.
    compiled_agent = compile_agent(agent)
    controllers = np.tile(agent.weights.numpy(), (len(seeds), 1))
    env = EncodedEnv(create_batched_env(agent.env_config, agent.interface), compiled_agent)
    expected = loop.run_rollout(compiled_agent, env, controllers, seeds, 25, True)
    actual = run_on_gpu(agent, seeds, 25, True)
    assert len(set(expected.decision_counts)) > 1 and expected.decision_counts.max() < env.max_decisions
    np.testing.assert_array_equal(actual.decision_counts, expected.decision_counts)
    np.testing.assert_allclose(actual.returns, expected.returns)
    np.testing.assert_allclose(actual.input_moments, expected.input_moments, atol=0.01 * expected.decision_counts.sum())
    for actual_trajectory, expected_trajectory in zip(actual.trajectories, expected.trajectories, strict=True):
        np.testing.assert_allclose(actual_trajectory.latents, expected_trajectory.latents, atol=0.05)
        np.testing.assert_allclose(actual_trajectory.rewards, expected_trajectory.rewards, atol=1e-6)


def test_graph_replay_equals_direct_calls_with_sampling(monkeypatch):
    overrides = {"vision": "vae", "sample_latents": True, "controller_input": "z+prediction"}
    agent = create_agent(EnvConfig("racing"), resolve_settings("racing", "default", overrides))
    agent.weights.normal_(0, 0.2, generator=torch.Generator().manual_seed(0))
    replayed = run_on_gpu(agent, np.arange(40), 25, True)
    monkeypatch.setattr(loop, "CudaGraphFunction", lambda function: function)
    np.testing.assert_equal(replayed, run_on_gpu(agent, np.arange(40), 25, True))


def test_repeated_captures_reserve_no_more_memory():
    agent = mindseye.load("racing-gqn")
    reserved_bytes = []
    for _ in range(12):
        run_on_gpu(agent, np.zeros(256, int), 1)
        reserved_bytes.append(torch.cuda.memory_reserved())
    assert reserved_bytes[-1] == reserved_bytes[4]


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param((), id="gqn"),
        pytest.param(("--vision=vae", "--sample-latents", "--controller-input=z+prediction"), id="vae"),
        pytest.param(("--decoder=thesis", "--pool-channels=4", "--draw-steps=2", "--bfloat16"), id="thesis"),
        pytest.param(DREAM_FLAGS, id="dream"),
        pytest.param(ONLINE_VISION_FLAGS, id="online vision"),
    ],
)
def test_run_resumes_across_gpu_and_cpu(tmp_path, flags):
    for generations, device in enumerate(("cuda", "cpu", "cuda"), 3):
        metrics = train_tiny_run(tmp_path, *flags, f"--device={device}", f"--generations={generations}").metrics
        assert metrics[-1]["step"] == generations and np.isfinite(metrics[-1]["validation"])

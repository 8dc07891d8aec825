"""Tests of the GPU code paths that run without a GPU."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import TINY_SETTINGS, get_cli_error, train_tiny_run
from mock_device import MOCK_DEVICE, InlineExecutor, MockDeviceMode, MockGraph, MockSimulator, MockTensor
from test_rollout import ARCHITECTURES, build_agent, sample_controllers
from torch.utils._python_dispatch import _disable_current_modes

from mindseye.config.compute import ComputeOptions
from mindseye.envs.defaults import resolve_settings
from mindseye.envs.selection import EnvSelection
from mindseye.errors import MindseyeError
from mindseye.rollout import devices, dream_runner, loop, runner
from mindseye.rollout.devices import CPU, CUDA, choose_devices
from mindseye.rollout.dream_env import DreamEnv, compute_dream_start_states
from mindseye.rollout.workers import WorkerPool
from mindseye.storage.agent_file import pack_agent
from mindseye.training import run
from mindseye.training.plan import plan_run


def run_gpu_check(name, **environment_variables):
    command = [sys.executable, Path(__file__).with_name("gpu_checks.py"), name]
    result = subprocess.run(command, env=os.environ | environment_variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_kernels_match_cpu_envs_in_cuda_simulator():
    assert run_gpu_check("run_in_simulator", NUMBA_ENABLE_CUDASIM="1") == ["racing", "maze"]


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="requires the gpu extra")
def test_kernels_compile_to_ptx():
    assert run_gpu_check("compile_to_ptx") == ["step_cars", "render_tracks", "step_players", "render_mazes"]


def test_missing_gpu_is_reported_and_device_cpu_does_not_initialize_cuda(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "no CUDA GPU" in get_cli_error("train", "racing", "--out", tmp_path / "run", "--device=cuda")
    assert "CUDA GPU" in get_cli_error("train", "racing", "--out", tmp_path / "run", "--simulate-on-gpu")
    assert not list(tmp_path.iterdir())
    if torch.cuda.is_initialized():
        pytest.skip("an earlier test has started CUDA")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # Any use of CUDA now fails.
    train_tiny_run(tmp_path, "--device=cpu")
    assert not torch.cuda.is_initialized()


@pytest.fixture
def working_gpu(monkeypatch):
    monkeypatch.setattr(devices, "find_cuda_error", lambda: None)
    monkeypatch.setattr(devices, "_has_gpu_extra", lambda: True)


@pytest.mark.usefixtures("working_gpu")
@pytest.mark.parametrize(
    ("compute_options", "env_name", "preset", "expected"),
    [
        (ComputeOptions(), "racing", "default", (CPU, CPU)),
        (ComputeOptions(), "racing", None, (CPU, CPU)),
        (ComputeOptions(), "racing", "thesis", (CUDA, CPU)),
        (ComputeOptions(device="cpu"), "racing", "thesis", (CPU, CPU)),
        (ComputeOptions(device="cuda"), "racing", "default", (CUDA, CUDA)),
        (ComputeOptions(device="cuda"), "maze", None, (CPU, CUDA)),
        (ComputeOptions(device="cuda"), "dmlab", "default", (CUDA, CPU)),
        (ComputeOptions(device="cuda"), "CartPole-v1", "default", (CUDA, CPU)),
        (ComputeOptions(device="cuda", cluster="tcp://scheduler"), "racing", "default", (CUDA, CPU)),
        (ComputeOptions(simulate_on_gpu=True), "racing", "default", (CUDA, CUDA)),
    ],
)
def test_choose_devices(compute_options, env_name, preset, expected):
    assert choose_devices(compute_options, env_name, preset and resolve_settings(env_name, preset, {}))[:2] == expected


def test_gpu_failing_self_check_is_skipped_by_auto_and_rejected_by_cuda(monkeypatch):
    def raise_missing_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nmore details")

    settings = resolve_settings("racing", "thesis", {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", raise_missing_kernel)
    chosen_devices = choose_devices(ComputeOptions(), "racing", settings)
    assert chosen_devices[:2] == (CPU, CPU)
    assert "no kernel image is available)" in devices.describe_devices(chosen_devices, 2, None)
    with pytest.raises(MindseyeError, match=r"no kernel image is available\)$"):
        choose_devices(ComputeOptions(device="cuda"), "racing", settings)


@pytest.fixture
def mock_gpu(monkeypatch):
    """Call the result to enter the mock device's dispatch mode."""
    unpack_agent = runner.unpack_agent

    def unpack_on_host(*arguments):
        with _disable_current_modes():
            return unpack_agent(*arguments)

    for module in (runner, run):
        monkeypatch.setattr(module, "create_cuda_simulator", MockSimulator)
    monkeypatch.setattr(runner, "worker_cache", runner._WorkerCache())
    monkeypatch.setattr(runner, "unpack_agent", unpack_on_host)
    monkeypatch.setattr(loop, "CudaGraphFunction", MockGraph)
    monkeypatch.setattr(run, "ThreadPoolExecutor", InlineExecutor)
    # A subclass cannot give views of its weights in inference mode.
    monkeypatch.setattr(runner, "run_rollout", torch.no_grad()(loop.run_rollout.__wrapped__))
    monkeypatch.setattr(dream_runner, "run_rollout", runner.run_rollout)
    monkeypatch.setattr(
        dream_runner, "compute_dream_start_states", torch.no_grad()(compute_dream_start_states.__wrapped__)
    )
    return MockDeviceMode


def assert_results_match(actual, expected):
    np.testing.assert_array_equal(actual.decision_counts, expected.decision_counts)
    np.testing.assert_allclose(actual.returns, expected.returns, atol=1e-4)
    np.testing.assert_allclose(actual.positive_returns, expected.positive_returns, atol=1e-4)
    np.testing.assert_allclose(actual.input_moments, expected.input_moments, atol=0.5, rtol=1e-3)
    np.testing.assert_equal(actual.outcomes, expected.outcomes)
    for actual_trajectory, expected_trajectory in zip(actual.trajectories, expected.trajectories, strict=True):
        for actual_column, expected_column in zip(actual_trajectory, expected_trajectory, strict=True):
            np.testing.assert_allclose(actual_column, expected_column, atol=0.02)


@pytest.mark.parametrize(
    ("env_name", "overrides"),
    [
        ("racing", {}),
        ("racing", ARCHITECTURES["sampling"]),
        ("racing", {"pool_channels": 4}),
        ("maze", {"optimizer": "cmaes"}),
        ("maze", {}),
    ],
    ids=["default", "sampling", "pool encoder", "maze", "ppo"],
)
def test_masked_graph_replay_matches_cpu_rollout(mock_gpu, env_name, overrides):
    agent = build_agent(overrides | {"repeat": 8}, env_name)
    shard = runner.Shard(agent.env_config, sample_controllers(agent, 6), np.arange(6), 3, True, None, CPU)
    packed_agent = pack_agent(agent)
    expected = runner.run_shard(packed_agent, shard)
    with mock_gpu():
        actual = runner.run_shard(packed_agent, shard._replace(device=MOCK_DEVICE))
    assert len(set(expected.decision_counts)) > 1
    assert_results_match(actual, expected)


def test_dream_graph_replay_matches_cpu_rollout(mock_gpu):
    agent = build_agent({}, preset="dream")
    controllers = sample_controllers(agent, 4)
    start_indices = np.arange(4) % 2
    shard = runner.Shard(agent.env_config, controllers[:1], np.arange(1), 20, True, None, CPU)
    trajectory = runner.run_shard(pack_agent(agent), shard).trajectories[0]
    start_states = compute_dream_start_states(agent, [(trajectory, 0), (trajectory, 5)], 10)
    expected = loop.run_rollout(agent, DreamEnv(agent, start_states), controllers, start_indices, record=True)
    with mock_gpu():
        actual = runner.run_rollout(
            agent.to(MOCK_DEVICE), DreamEnv(agent, start_states), controllers, start_indices, record=True
        )
    assert_results_match(actual, expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
@pytest.mark.parametrize(
    "variant_overrides",
    [
        {},
        {"vision": "vae", "sample_latents": True, "controller_input": "z+prediction"},
        {"decoder": "thesis", "pool_channels": 4, "draw_steps": 2},
        {"dream": True, "memory_action": "current", "delta": 1, "memory_unroll": 2, "memory_noise": 0.1},
        {"poses": "estimated", "vision_rounds": 1, "memory_generations": 1, "replay_frames": 16},
        {"optimizer": "ppo", "ppo_episodes": 4, "policy_lstm_size": 4, "ramp_generations": 2},
    ],
    ids=["gqn", "vae", "thesis", "dream", "online vision", "ppo"],
)
def test_training_and_resuming_keep_tensors_on_chosen_device(tmp_path, mock_gpu, variant_overrides):
    pool = WorkerPool(InlineExecutor(), 1, MOCK_DEVICE, MOCK_DEVICE)
    for generations in (1, 2):
        overrides = TINY_SETTINGS | variant_overrides | {"vision_steps": 2, "generations": generations, "repeat": 32}
        plan = plan_run(EnvSelection("racing"), tmp_path, overrides, in_study=True)
        agent = run.create_agent(plan.env_config, plan.settings)
        with plan.run_directory.acquire_lock(plan.env_config, plan.settings), mock_gpu():
            run.run_stages(agent, plan.env_config, plan.settings, plan.run_directory, pool)
        assert isinstance(agent.weights, MockTensor) and plan.run_directory.read_metrics()[-1]["step"] == generations

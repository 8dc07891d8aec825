"""Bounds checks of the kernels, and slow checks for leaks."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from mindseye.config.settings import Settings
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.racing.env import BatchedRacingEnv
from mindseye.envs.registry import build_interface, create_batched_env
from mindseye.models.compiled_agent import compile_agent
from mindseye.rollout.encoded_env import EncodedEnv
from mindseye.rollout.loop import run_rollout
from mindseye.training.factories import create_agent
from mindseye.training.vision_stage import VisionStage


def exercise_env(env_name, batch_count):
    """Run `batch_count` batches, each of 50 resets and 10,000 steps."""
    interface = build_interface(EnvConfig(env_name), Settings())
    rng = np.random.default_rng(0)
    env_indices = np.arange(50)
    env = create_batched_env(EnvConfig(env_name), interface)
    for batch_index in range(batch_count):
        env.reset(50 * batch_index + env_indices)
        for _ in range(20):
            env.render_frames(env_indices, rng.integers(1, 100))
            env.step(
                env_indices,
                interface.to_env_actions(rng.uniform([-0.3, -0.1], 1 if batch_index % 2 else 0.3, (50, 2))),
                10,
            )
        env.sample_views(rng, 20, 3, 64)
        env.render_into(env_indices, np.empty((50, 96, 96, 3), np.uint8))


def exercise_all_kernels():
    for env_name in ("racing", "maze"):
        exercise_env(env_name, 6)
    agent = compile_agent(
        create_agent(EnvConfig("racing"), Settings(controller_hidden=3, controller_input="z+prediction"))
    )
    run_rollout(agent, EncodedEnv(BatchedRacingEnv(10), agent), np.zeros((11, agent.controller.size)), np.arange(11))


@pytest.mark.parametrize("env_name", ["racing", "maze"])
@pytest.mark.slow
def test_memory_usage_is_constant_over_10_000_resets_and_1_million_steps(env_name):
    exercise_env(env_name, 10)
    initial_rss = psutil.Process().memory_info().rss
    exercise_env(env_name, 200)
    assert psutil.Process().memory_info().rss - initial_rss < 20e6


def test_kernels_pass_bounds_checks(tmp_path):
    script = f"import runpy; runpy.run_path({__file__!r})['exercise_all_kernels']()"
    environment_variables = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_OPT": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=environment_variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_vision_stage_metrics_are_finite_and_memory_usage_is_independent_of_steps():
    peak_rss = []
    for seed, step_count in enumerate((100, 100, 1000)):
        with ThreadPoolExecutor(1) as executor:
            stage = VisionStage(Settings(seed=seed, vision_steps=step_count), BatchedRacingEnv(), executor)
            rows = [(stage.run_iteration(), psutil.Process().memory_info().rss) for _ in range(step_count // 50)]
        assert all(np.isfinite(list(row.values())).all() for row, _ in rows)
        peak_rss.append(max(rss for _, rss in rows))
    assert peak_rss[2] - peak_rss[1] < 100 * 2**20  # Storing the views would take 2 GB.

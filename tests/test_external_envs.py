"""Training in third-party Gymnasium environments."""

import json
import subprocess
import sys
import threading

import gymnasium
import numpy as np
import psutil
import pytest
import toy_envs
from conftest import TINY_FLAGS, TINY_SETTINGS, get_cli_error

import mindseye
from mindseye import MindseyeError
from mindseye.cli import main
from mindseye.envs.defaults import resolve_settings
from mindseye.envs.external import env as external_env
from mindseye.envs.registry import create_batched_env
from mindseye.envs.selection import EnvSelection
from mindseye.training.factories import create_agent, create_view_sampler

QUICK_OPTIONS = TINY_SETTINGS | {"repeat": 1, "replay_frames": 200, "workers": 1}
LEARNING_OPTIONS = QUICK_OPTIONS | {
    "pool": 24,
    "population": 8,
    "latents": 4,
    "memory_size": 0,
    "controller_input": "z",
}


@pytest.mark.parametrize(
    ("observation_type", "action_type"),
    [("dict", "discrete"), ("channels_first", "asymmetric"), ("rendered", "discrete")],
)
def test_agent_learns_and_acts_in_env_action_space(tmp_path, observation_type, action_type):
    env_arguments = {"observation_type": observation_type, "action_type": action_type}
    agent = mindseye.train("BrightHalf-v0", tmp_path, env_arguments=env_arguments, **LEARNING_OPTIONS)
    assert mindseye.evaluate(tmp_path, episodes=20, workers=1)["mean"] > 7  # A random policy scores 4 of 8.
    env = gymnasium.make("BrightHalf-v0", **env_arguments, render_mode="rgb_array")
    observation, _ = env.reset(seed=0)
    assert env.action_space.contains(agent.act(env.render() if observation_type == "rendered" else observation))


@pytest.mark.parametrize("observation_type", ["gray", "channels_first", "dict", "two_images", "rendered"])
def test_all_observation_types_give_equal_frames(observation_type):
    def render_first_frames(observation_type):
        env_config = EnvSelection("BrightHalf-v0", env_arguments={"observation_type": observation_type}).resolve()
        settings = resolve_settings(
            env_config.env, "default", {"observation_key": "camera" * (observation_type == "two_images")}
        )
        env = create_batched_env(env_config, create_agent(env_config, settings).interface)
        env.reset(np.arange(4))
        return env.render_frames(np.arange(4), 64)

    assert np.array_equal(render_first_frames(observation_type), render_first_frames("rgb"))
    assert render_first_frames("rgb").std(0).any()


@pytest.mark.parametrize(
    ("env_arguments", "flags", "expected_message"),
    [
        ({"observation_type": "vector"}, [], "expected a grayscale or RGB image"),
        ({"observation_type": "two_images"}, [], "observation_key"),
        ({"observation_type": "two_images"}, ["--observation-key=5"], "no image under"),
        ({"observation_type": "unbounded"}, [], "finite bounds"),
        ({"action_type": "unbounded"}, [], "finite bounds"),
        ({"action_type": "binary"}, [], "MultiBinary"),
        ({"color": 1}, [], "color"),
        ({}, ["--vision=gqn"], "info['pose']"),
        ([], [], "JSON object"),
    ],
)
def test_unsupported_env_is_rejected_with_reason(tmp_path, env_arguments, flags, expected_message):
    message = get_cli_error(
        "train", "BrightHalf-v0", "--out", tmp_path / "run", "--env-arguments", json.dumps(env_arguments), *flags
    )
    assert expected_message in message
    assert not list(tmp_path.iterdir())


def test_unbounded_episode_is_truncated(tmp_path, monkeypatch):
    monkeypatch.setattr(external_env, "DEFAULT_STEP_LIMIT", 5)
    mindseye.train("BrightHalf-v0", tmp_path, env_arguments={"episode_length": -1}, **QUICK_OPTIONS)
    last_row = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert last_row["decisions"] == 5 * last_row["episodes"]


def test_env_module_reaches_workers_but_is_not_stored(tmp_path):
    main(["train", "toy_envs:BrightHalf-v0", "--out", str(tmp_path), "--workers=2", *TINY_FLAGS, "--replay-frames=50"])
    assert not any(b"toy_envs" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_factory_with_poses_trains_gqn(tmp_path):
    lock = threading.Lock()
    with pytest.raises(MindseyeError, match="cannot be sent to workers"):
        mindseye.train(lambda: lock and toy_envs.create_maze_with_poses(), tmp_path, **QUICK_OPTIONS | {"workers": 2})
    agent = mindseye.train(toy_envs.create_maze_with_poses, tmp_path, vision="gqn", **QUICK_OPTIONS)
    with pytest.raises(MindseyeError, match="came from a factory"):
        mindseye.evaluate(agent, workers=1)
    score = mindseye.evaluate(agent, env=toy_envs.create_maze_with_poses, episodes=2, workers=1)
    assert score["returns"] == json.loads((tmp_path / "score.json").read_text())["returns"]

    env_config = EnvSelection(toy_envs.create_maze_with_poses).resolve()
    replay = create_view_sampler(
        env_config, resolve_settings(env_config.env, "smoke", {"vision": "gqn"}), agent.interface
    )
    displacements = np.diff(replay.sample_views(np.random.default_rng(0), 2000, 2, 64).poses[..., :2], axis=1)
    assert displacements.std() == pytest.approx(1, abs=0.1)
    # No scene spans two episodes.
    assert np.abs(displacements).max() < 10


@pytest.mark.slow
def test_vizdoom_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # ViZDoom writes its configuration to the working directory.
    env_arguments = {"frame_skip": 16, "screen_resolution": "RES_160X120"}
    agent = mindseye.train("VizdoomTakeCover-v1", "run", env_arguments=env_arguments, shard_episodes=1, **QUICK_OPTIONS)
    first_returns, second_returns = (mindseye.evaluate(agent, episodes=2, workers=1)["returns"] for _ in range(2))
    assert first_returns == second_returns and min(first_returns) > 50


def test_vizdoom_processes_exit_when_parent_is_killed(tmp_path):
    script = """
import numpy as np
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.external.env import BatchedExternalEnv, build_external_interface
env_config = EnvConfig("VizdoomTakeCover-v1")
env = BatchedExternalEnv(env_config, build_external_interface(env_config, ""))
env.reset(np.arange(1))
env.reset(np.arange(2))
print("ready", flush=True)
input()
"""
    with psutil.Popen(
        [sys.executable, "-c", script], cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        assert b"ready\n" in parent.stdout
        children = parent.children()
        assert sum(child.name() == "vizdoom" for child in children) == 2
        parent.kill()
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, 3)[1])

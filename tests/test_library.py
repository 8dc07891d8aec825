"""Shipped agents, the examples, and integration with other libraries."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from conftest import TINY_SETTINGS, get_cli_error, read_run_results, train_tiny_run
from PIL import Image
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mindseye
from mindseye import MindseyeError
from mindseye.cli import main
from mindseye.config import presets
from mindseye.config.seeds import FIRST_TEST_SEED
from mindseye.envs.registry import get_definition
from mindseye.interop.latents import LatentObservation
from mindseye.interop.sb3 import BatchedVecEnv
from mindseye.storage.run_directory import RunDirectory
from mindseye.training import run
from mindseye.training.tensorboard_log import open_tensorboard_log

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
GYMNASIUM_IDS = {"racing": "mindseye/CarRacing-v0", "maze": "mindseye/Maze-v0"}


def run_episode(env, compute_action, seed=FIRST_TEST_SEED):
    observation = env.reset(seed=seed)[0]
    episode_return = 0.0
    done = False
    while not done:
        observation, reward, terminated, truncated, info = env.step(compute_action(observation))
        episode_return = episode_return + reward
        done = terminated or truncated
    return episode_return, info


@pytest.mark.parametrize("name", ["racing-gqn", "racing-vae", "maze-gqn", "maze-vae"])
def test_shipped_agent_reaches_documented_score(name):
    docs = (EXAMPLES_DIRECTORY.parent / "docs/usage.md").read_text()
    documented_score = float(
        next(line for line in docs.splitlines() if line.startswith(f"| `{name}`")).split("|")[2].split()[0]
    )
    score = mindseye.evaluate(name, episodes=100, workers=1)
    assert score["mean"] > documented_score - max(2 * score["ci95"], 0.005 * documented_score)


def test_maze_agent_return_matches_in_gymnasium_maze():
    """`act` averages 64x64 frames down and `maze` renders 32x32, so single episodes diverge."""
    agent = mindseye.load("maze-gqn")
    score = mindseye.evaluate(agent, episodes=16, workers=1)
    env = gymnasium.make(GYMNASIUM_IDS["maze"])
    total_return = 0
    for seed in range(score["seed"], score["seed"] + 16):
        observation, _ = env.reset(seed=seed)
        agent.reset()
        for _ in range(375):
            observation, reward, *_ = env.step(agent.act(observation))
            total_return += reward
    assert total_return / 16 == pytest.approx(score["mean"], rel=0.3)


@pytest.mark.parametrize("env_name", GYMNASIUM_IDS)
def test_onnx_export_matches_agent_actions(tmp_path, env_name):
    main(["export", f"{env_name}-gqn", "--out", str(tmp_path / "a.onnx")])
    assert [path.name for path in tmp_path.iterdir()] == ["a.onnx"]
    assert b"site-packages" not in (tmp_path / "a.onnx").read_bytes()
    assert "exists" in get_cli_error("export", f"{env_name}-gqn", "--out", tmp_path / "a.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    agent = mindseye.load(f"{env_name}-gqn")
    state = np.zeros(session.get_inputs()[1].shape, np.float32)

    def compute_action(frame):
        nonlocal state
        action, state = session.run(None, {"frame": frame, "state": state})
        np.testing.assert_allclose(action, agent.act(frame), atol=0.02)
        return action

    run_episode(gymnasium.make(GYMNASIUM_IDS[env_name], max_episode_steps=120), compute_action)
    if env_name == "racing":
        script = "import runpy, sys; sys.modules['torch'] = None; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
        output = subprocess.check_output(
            [sys.executable, "-c", script, EXAMPLES_DIRECTORY / "onnx_lap.py", tmp_path / "a.onnx"]
        )
        assert b"'lap_finished': True" in output


def test_latent_observation_matches_controller_input():
    agent = mindseye.load("racing-gqn")
    env = LatentObservation(gymnasium.make(GYMNASIUM_IDS["racing"]), agent)
    pixel_env = gymnasium.make(GYMNASIUM_IDS["racing"])
    (vector, _) = env.reset(seed=0)
    (frame, _) = pixel_env.reset(seed=0)
    frames = []
    actions = []
    vectors = []
    for step in range(40):
        action = np.float32([0.1 * np.sin(step), 0.6 * (step % 5 > 0), 0.2 * (step % 5 == 0)])
        frames.append(frame)
        actions.append(action)
        vectors.append(vector)
        vector, reward, *_ = env.step(action)
        (_, first_reward, *_) = pixel_env.step(action)
        (frame, second_reward, *_) = pixel_env.step(action)
        assert reward == first_reward + second_reward and env.observation_space.contains(vector)
    agent_actions = np.array([agent.interface.to_agent_action(action) for action in actions], np.float32)
    np.testing.assert_allclose(agent.interface.to_env_actions(agent_actions), actions, atol=1e-6)
    latents = agent.encode(frames)
    hidden = agent.memory.compute_hidden_states(latents[:, None], torch.tensor(agent_actions)[:, None])[:, 0].detach()
    np.testing.assert_allclose(vectors, torch.cat([latents, hidden], 1), atol=1e-4)
    torch.testing.assert_close(agent.predict(latents, actions), agent.memory.predict(latents, hidden).mean())


@pytest.mark.parametrize(
    ("env_id", "options"), [(GYMNASIUM_IDS["maze"], {}), (GYMNASIUM_IDS["racing"], {"lap_complete_percent": 0.0068})]
)
def test_batched_vec_env_matches_dummy_vec_env_and_trains_ppo(env_id, options):
    options = options | {"max_episode_steps": 5}
    actual_env = BatchedVecEnv(env_id, 4, **options)
    expected_env = DummyVecEnv([lambda: gymnasium.make(env_id, **options)] * 4)
    assert actual_env.seed(3) == expected_env.seed(3) and np.array_equal(actual_env.reset(), expected_env.reset())
    for _ in range(12):
        actions = np.array([actual_env.action_space.sample() for _ in range(4)])
        result = actual_env.step(actions)
        assert all(bool(info.pop("episode", None)) == done for done, info in zip(*result[2:], strict=True))
        np.testing.assert_equal(result, expected_env.step(actions))
        np.testing.assert_equal(actual_env.reset_infos, expected_env.reset_infos)
    assert PPO("CnnPolicy", actual_env, n_steps=16, n_epochs=1).learn(64).num_timesteps == 64


def test_look_inside_example(smoke_run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(smoke_run.run_directory), str(tmp_path / "a.png")])
    runpy.run_path(str(EXAMPLES_DIRECTORY / "look_inside.py"))
    frame, future, imagined = np.hsplit(np.array(Image.open(tmp_path / "a.png"), float), 3)
    assert np.abs(frame - future).mean() < np.abs(frame - imagined).mean() < 40


@pytest.mark.slow
def test_own_vision_model_example(tmp_path):
    output = subprocess.check_output([sys.executable, EXAMPLES_DIRECTORY / "own_vision_model.py", tmp_path], text=True)
    assert float(output) > 0


def test_custom_vision_run_requires_model_to_load_or_resume(tmp_path):
    model_class = runpy.run_path(str(EXAMPLES_DIRECTORY / "own_vision_model.py"))["LinearAutoencoder"]
    mindseye.train("racing", tmp_path, vision_model=model_class, workers=1, **TINY_SETTINGS)
    for call in (lambda: mindseye.load(tmp_path), lambda: mindseye.train("racing", tmp_path)):
        with pytest.raises(MindseyeError, match="pass it as vision_model"):
            call()
    mindseye.train("racing", tmp_path, vision_model=model_class, generations=5, workers=1)
    assert read_run_results(tmp_path).metrics[-1]["step"] == 5


def test_vision_from_reuses_encoder(smoke_run, tmp_path):
    settings = {name: value for name, value in TINY_SETTINGS.items() if not name.startswith("vision")}
    agent = mindseye.train("racing", tmp_path / "a", vision_from=smoke_run.run_directory, seed=5, workers=1, **settings)
    torch.testing.assert_close(agent.encoder.state_dict(), mindseye.load(smoke_run.run_directory).encoder.state_dict())
    with pytest.raises(MindseyeError, match="latents=8"):
        mindseye.train("racing", tmp_path / "b", vision_from=smoke_run.run_directory, latents=8)


def test_resume_ignores_changed_defaults_and_presets(tmp_path, monkeypatch):
    train_tiny_run(tmp_path, "--preset=smoke")
    original_config = RunDirectory(tmp_path).load_config()
    monkeypatch.setattr(get_definition("racing"), "default_settings", {"sigma": 1.0})
    monkeypatch.setitem(presets._SMOKE, "delta", 5)
    train_tiny_run(tmp_path, "--preset=smoke")
    assert RunDirectory(tmp_path).load_config() == original_config


def test_tensorboard_logs_each_step_once_after_resume(tmp_path, monkeypatch):
    run_iteration = run.SearchStage.run_iteration

    def run_iteration_or_interrupt(stage):
        if stage.completed_steps == 3:
            raise KeyboardInterrupt
        return run_iteration(stage)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(run.SearchStage, "run_iteration", run_iteration_or_interrupt)
        train_tiny_run(tmp_path)
    train_tiny_run(tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard/search")).Reload().Scalars("search/mean")
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()][-4:]
    assert [(event.step, event.value) for event in events] == [
        (row["step"], pytest.approx(row["mean"])) for row in rows
    ]


def test_tensorboard_prefers_latest_log_after_immediate_restart(tmp_path):
    for value in (1.0, 2.0):
        with open_tensorboard_log(tmp_path, "search", 0) as log_metrics:
            log_metrics(1, {"mean": value})
    events = EventAccumulator(str(tmp_path / "tensorboard/search")).Reload().Scalars("search/mean")
    assert [event.value for event in events] == [2.0]

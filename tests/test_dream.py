"""Training the controller in the dream environment."""

import json

import imageio.v2 as imageio
import numpy as np
import pytest
import torch
import toy_envs  # noqa: F401
from conftest import DREAM_FLAGS, TINY_SETTINGS, get_cli_error, train_tiny_run

import mindseye
from mindseye.cli import main
from mindseye.envs.defaults import resolve_settings
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.racing.env import BatchedRacingEnv
from mindseye.report import plots
from mindseye.report.inputs import find_report_inputs
from mindseye.rollout import runner
from mindseye.rollout.dream_env import DreamEnv, compute_dream_start_states
from mindseye.rollout.encoded_env import EncodedEnv
from mindseye.rollout.loop import run_rollout
from mindseye.rollout.results import Trajectory
from mindseye.training.factories import create_agent
from mindseye.training.memory_trainer import MemoryTrainer


@pytest.fixture(scope="module")
def dream_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("dream_run")
    return run_directory, train_tiny_run(run_directory, *DREAM_FLAGS)


def test_dream_preset_uses_at_most_2000_real_episodes():
    settings = resolve_settings("racing", "dream", {})
    assert settings.pool + settings.population * len(range(0, settings.generations, settings.real_every)) <= 2000


def test_real_returns_do_not_affect_search(tmp_path, dream_run, monkeypatch):
    run_shard = runner.run_shard
    episode_counts = []

    def run_shard_with_negated_returns(agent, shard):
        result = run_shard(agent, shard)
        episode_counts.append(len(shard.seeds))
        return result._replace(returns=-result.returns, positive_returns=-result.positive_returns)

    monkeypatch.setattr(runner, "run_shard", run_shard_with_negated_returns)
    assert train_tiny_run(tmp_path, *DREAM_FLAGS)[1:] == dream_run[1][1:]
    assert sum(episode_counts) == 4 + 2 * 4 + 2  # The pool, two rounds and the final test.


def test_dream_reproduces_real_episode_only_for_same_controller(dream_run):
    agent = mindseye.load(dream_run[0])
    controllers = np.stack([agent.weights.numpy(), -agent.weights.numpy()])
    real_trajectory = run_rollout(
        agent, EncodedEnv(BatchedRacingEnv(), agent), controllers[:1], np.array([3]), record=True
    ).trajectories[0]
    start_indices = 0, 5, 30
    dream_env = DreamEnv(
        agent, compute_dream_start_states(agent, [(real_trajectory, start) for start in start_indices], 8)
    )
    dream_trajectories = run_rollout(
        agent, dream_env, controllers.repeat(3, 0), np.tile(np.arange(3), 2), record=True
    ).trajectories
    for start, same_controller, other_controller in zip(
        start_indices, dream_trajectories[:3], dream_trajectories[3:], strict=True
    ):
        np.testing.assert_allclose(same_controller.latents, real_trajectory.latents[start : start + 8], atol=1e-5)
        np.testing.assert_allclose(same_controller.actions, real_trajectory.actions[start : start + 8], atol=1e-5)
        assert np.abs(other_controller.latents - same_controller.latents).max() > 1e-3


def test_dream_rewards_current_action_until_predicted_termination():
    """The reward is actions[0] + 1, and actions[1] > 0.6 terminates the episode."""
    size_settings = {"latents": 2, "memory_size": 16, "memory_hidden": 16, "memory_window": 8, "memory_rate": 0.03}
    settings = resolve_settings("racing", "dream", size_settings | {"memory_generations": 1, "memory_updates": 300})
    agent = create_agent(EnvConfig("racing"), settings)
    rng = np.random.default_rng(0)
    trajectories = []
    for actions in rng.uniform(-1, 1, (256, 100, 2)).astype(np.float32):
        actions = actions[: (actions[:, 1] > 0.6).argmax() + 1]
        trajectories.append(
            Trajectory(rng.standard_normal(actions.shape, np.float32), actions, actions[:, 0] + 1, True)
        )
    trainer = MemoryTrainer(settings, agent.memory)
    trainer.add_trajectories(trajectories)
    trainer.train_generation(0)

    controllers = np.zeros((3, agent.controller.size), np.float32)
    controllers[:, -2:] = np.arctanh([(0.5, -0.5), (-0.5, -0.5), (0.5, 0.9)])
    start_states = compute_dream_start_states(agent, [(trajectories[0], 0)], 4)
    start_indices = np.zeros(3, int)
    result = run_rollout(agent, DreamEnv(agent, start_states), controllers, start_indices)
    assert result.returns == pytest.approx([6, 2, 0.6], abs=0.4)
    capped_result = run_rollout(agent, DreamEnv(agent, start_states, 1.0), controllers, start_indices)
    assert capped_result.returns[0] == pytest.approx(4, abs=0.2)


def test_dream_training_solves_gymnasium_env(tmp_path):
    size_settings = {
        "repeat": 1,
        "replay_frames": 200,
        "latents": 4,
        "memory_size": 16,
        "memory_hidden": 16,
        "dream_length": 4,
    }
    search_settings = {
        "generations": 16,
        "population": 16,
        "pool": 64,
        "first_trials": 16,
        "trials": 16,
        "real_every": 4,
    }
    memory_settings = {"memory_generations": 16, "memory_updates": 15, "memory_batch": 16, "memory_rate": 0.03}
    settings = (
        TINY_SETTINGS | size_settings | search_settings | memory_settings | {"reward_weight": 3, "test_episodes": 20}
    )
    mindseye.train("BrightHalf-v0", tmp_path, preset="dream", workers=1, **settings)
    # The maximum is 8, and a random policy scores 4.
    assert json.loads((tmp_path / "score.json").read_text())["mean"] > 7


def test_only_terminated_episodes_are_terminal():
    agent = mindseye.load("racing-gqn")
    controllers = np.stack([agent.weights.numpy(), 0 * agent.weights.numpy()])
    for reward_timeout in (0, 25):
        result = run_rollout(
            agent, EncodedEnv(BatchedRacingEnv(), agent), controllers, np.array([0, 0]), reward_timeout, True
        )
        assert [trajectory.terminal for trajectory in result.trajectories] == [True, False]


def test_watch_records_dream_and_report_plots_dream_scores(tmp_path, dream_run):
    run_directory, (metrics, *_) = dream_run
    main(["watch", str(run_directory), "--dream", "--out", str(tmp_path / "dream.mp4")])
    with imageio.get_reader(tmp_path / "dream.mp4") as video:
        frames = torch.tensor(np.array([video.get_data(frame_index) for frame_index in (0, 30)])).float()
    assert frames.shape[2] == 640 and (frames[0, :, :320] - frames[1, :, :320]).abs().mean() > 5
    for agent in ("racing-gqn", run_directory / "agent.safetensors"):
        assert "--preset dream" in get_cli_error("watch", agent, "--dream", "--out", tmp_path / "other.mp4")
    points = [point[-2:] for point in plots.plot_dream_returns(find_report_inputs([run_directory]).rows).data]
    assert points == [(row["mean"], row["real_mean"]) for row in metrics if "real_mean" in row] and len(points) == 2

"""An agent runs in the environment that the user specified, or is rejected."""

import json
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import toy_envs
from conftest import MINIMAL_SETTINGS
from gymnasium import spaces, wrappers

import mindseye
from mindseye import MindseyeError
from mindseye.envs.defaults import resolve_settings
from mindseye.envs.external import env as external_env
from mindseye.envs.registry import create_batched_env
from mindseye.envs.selection import EnvSelection
from mindseye.rollout.encoded_env import EncodedEnv
from mindseye.rollout.loop import run_rollout
from mindseye.training.factories import create_agent


def build_agent(env, **overrides):
    env_config = EnvSelection(env).resolve()
    return create_agent(env_config, resolve_settings(env_config.env, "default", overrides))


def create_toy_env(**attributes):
    env = toy_envs.BrightHalfEnv(action_type="asymmetric")
    vars(env).update(attributes)
    return env


@pytest.mark.parametrize(
    ("training_env_id", "env"), [("mindseye/Maze-v0", "maze"), ("mindseye/CarRacing-v0", "racing")]
)
def test_gymnasium_agent_is_rejected_by_built_in_env(training_env_id, env):
    with pytest.raises(MindseyeError, match="crop or action units"):
        mindseye.evaluate(build_agent(training_env_id), env=env, workers=1)


def test_maze_agent_passes_max_turn_to_gymnasium_maze():
    agent = build_agent("maze", max_turn=90)
    agent.weights[-2:] = 0.2
    expected, actual = (
        mindseye.evaluate(agent, env=env, episodes=2, workers=1) for env in ("maze", "mindseye/Maze-v0")
    )
    assert actual["returns"] == pytest.approx(expected["returns"])
    assert expected["training_layouts"]
    assert "training_layouts" not in mindseye.evaluate(agent, generated=True, episodes=1, workers=1)


@pytest.mark.parametrize(
    ("attributes", "expected_message"),
    [
        ({"action_space": spaces.Box(-1, 1, (1,))}, r"Box\(\[-1\], \[1\]\), but the agent needs Box\(\[10\], \[14\]\)"),
        ({"observation_space": spaces.Box(0, 1, (20, 30, 3))}, "from 0 to 1, but the agent needs .* from 0 to 255"),
    ],
)
def test_different_bounds_with_same_shapes_are_rejected(attributes, expected_message):
    with pytest.raises(MindseyeError, match=expected_message):
        mindseye.evaluate(build_agent(create_toy_env), env=lambda: create_toy_env(**attributes), workers=1)


def test_stored_env_arguments_are_merged_and_env_is_described(tmp_path, capsys):
    mindseye.train(
        "BrightHalf-v0", tmp_path, env_arguments={"action_type": "asymmetric"}, workers=1, **MINIMAL_SETTINGS
    )
    assert max(mindseye.evaluate(tmp_path, env_arguments={"episode_length": 1}, episodes=9, workers=1)["returns"]) == 1
    description = (
        "BrightHalf-v0: pixels from the observation (20, 30, 3) from 0 to 255; "
        "actions Box([10], [14]); no declared step"
    )
    assert capsys.readouterr().err.count(description) == 2


def test_unsupported_image_requires_render_fallback():
    def create_stacked_env():
        env = gymnasium.make("mindseye/CarRacing-v0", render_mode="rgb_array")
        return wrappers.FrameStackObservation(wrappers.GrayscaleObservation(env), 4)

    with pytest.raises(MindseyeError, match=r"\(4, 96, 96\).*--render-fallback"):
        build_agent(create_stacked_env)
    assert build_agent(create_stacked_env, render_fallback=True).interface.rendered


def run_episode(env_factory):
    agent = build_agent(env_factory)
    env = EncodedEnv(create_batched_env(EnvSelection(env_factory).resolve(), agent.interface), agent)
    return run_rollout(agent, env, agent.weights.numpy()[None], np.arange(1), record=True)


class TruncateOnTermination(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, terminated, _, info = self.env.step(action)
        return observation, reward, terminated, terminated, info


@pytest.mark.parametrize(
    ("env_factory", "step_count", "terminal", "outcomes"),
    [
        (lambda: wrappers.TimeLimit(create_toy_env(_episode_length=-1), 15), 15, False, {}),
        (lambda: create_toy_env(_episode_length=15, max_steps=15), 15, True, {}),
        (lambda: create_toy_env(_episode_length=15), 10, False, {"capped": [1]}),
        (lambda: create_toy_env(_episode_length=5), 5, True, {"capped": [0]}),
        (lambda: TruncateOnTermination(create_toy_env(_episode_length=5)), 5, False, {"capped": [0]}),
    ],
)
def test_step_limits_and_terminal_states(monkeypatch, env_factory, step_count, terminal, outcomes):
    monkeypatch.setattr(external_env, "DEFAULT_STEP_LIMIT", 10)
    result = run_episode(env_factory)
    assert (result.decision_counts[0], result.trajectories[0].terminal) == (step_count, terminal)
    np.testing.assert_equal(result.outcomes, outcomes)


def test_saturated_action_is_within_float64_box():
    space = spaces.Box(-0.1, 0.1, (1,), np.float64)
    agent = build_agent(lambda: create_toy_env(action_space=space))
    for bias in (-50, 50):
        agent.weights[-1] = bias
        action = agent.act(np.zeros((20, 30, 3), np.uint8))
        assert space.contains(action) and action == pytest.approx(np.sign(bias) * 0.1)


def test_environment_state_does_not_leak_between_episodes():
    class FirstSeedRewardEnv(toy_envs.BrightHalfEnv):
        def reset(self, seed=None, options=None):
            vars(self).setdefault("first_seed", seed)
            return super().reset(seed=seed)

        def step(self, action):
            return super().step(action)[0], self.first_seed, True, False, {}

    score = mindseye.evaluate(build_agent(FirstSeedRewardEnv), env=FirstSeedRewardEnv, episodes=9, seed=0, workers=1)
    assert score["returns"] == list(range(9))


def test_maze_validation_uses_test_layouts(tmp_path):
    mindseye.train(
        "maze", tmp_path, workers=1, **MINIMAL_SETTINGS | {"generations": 1, "repeat": 8, "validation_episodes": 6}
    )
    validation = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["validation"]
    assert validation == mindseye.evaluate(tmp_path, episodes=6, seed=900_000_000, workers=1)["mean"] != 0


def test_vizdoom_video_rate_counts_skipped_frames(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # ViZDoom writes its configuration to the working directory.
    env_config = EnvSelection("VizdoomTakeCover-v1").resolve()
    env_configs = env_config, replace(env_config, arguments='{"frame_skip": 4}')
    frame_rates = [
        create_batched_env(each, external_env.build_external_interface(each, "")).steps_per_second
        for each in env_configs
    ]
    assert frame_rates == [35, 35 / 4]

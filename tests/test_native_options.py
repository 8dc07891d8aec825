"""The built-in Gymnasium environments' native options and snapshots, compared with Gymnasium's wrappers."""

import pickle
import runpy
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.preprocessing import is_image_space

from mindseye import MindseyeError
from mindseye.envs.agent_interface import resize_by_area
from mindseye.envs.gymnasium_grayscale import convert_to_grayscale
from mindseye.interop.sb3 import BatchedVecEnv

RACING_ID = "mindseye/CarRacing-v0"
MAZE_ID = "mindseye/Maze-v0"
ENV_IDS = [RACING_ID, MAZE_ID]


def create_env(env_id, env_count, **options):
    """`make` if `env_count` is None, and otherwise `make_vec`."""
    return gymnasium.make(env_id, **options) if env_count is None else gymnasium.make_vec(env_id, env_count, **options)


def sample_actions(env, count):
    env.action_space.seed(0)
    return [env.action_space.sample() for _ in range(count)]


def assert_steps_equal(actual, expected):
    """Rewards may differ by the order of summation."""
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-12)
    assert data_equivalence((actual[0], *actual[2:]), (expected[0], *expected[2:]), exact=True)


@pytest.mark.parametrize("autoreset_mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize(
    ("env_id", "options"),
    [(RACING_ID, {}), (RACING_ID, {"frame_size": 64, "lap_complete_percent": 0.0068}), (MAZE_ID, {})],
)
def test_vector_env_matches_grayscale_and_repeat_wrappers(env_id, options, autoreset_mode):
    actual_env = gymnasium.make_vec(
        env_id, 5, grayscale=True, action_repeat=4, time_limit=10, autoreset_mode=autoreset_mode, **options
    )
    expected_env = gymnasium.make_vec(
        env_id,
        5,
        "sync",
        {"autoreset_mode": autoreset_mode},
        [wrappers.GrayscaleObservation, lambda env: wrappers.RepeatAction(env, 4)],
        max_episode_steps=10,
        **options,
    )
    assert actual_env.observation_space == expected_env.observation_space
    assert data_equivalence(actual_env.reset(seed=0), expected_env.reset(seed=0), exact=True)
    for actions in sample_actions(actual_env, 8):
        assert_steps_equal(actual_env.step(actions), expected_env.step(actions))


@pytest.mark.parametrize(("env_id", "action_repeat", "step_count"), [(RACING_ID, 7, 143), (MAZE_ID, 4, 94)])
def test_default_time_limit_counts_simulator_steps(env_id, action_repeat, step_count):
    single_env, vector_env = (
        create_env(env_id, env_count, frame_size=16, action_repeat=action_repeat) for env_count in (None, 1)
    )
    expected_env = wrappers.RepeatAction(gymnasium.make(env_id, frame_size=16), action_repeat)
    for env in (single_env, vector_env, expected_env):
        env.reset(seed=0)
    action = np.full(single_env.action_space.shape, 0.05, np.float32)
    for step in range(1, step_count + 1):
        result = single_env.step(action)
        assert_steps_equal(result, expected_env.step(action))
        assert result[3] == vector_env.step(action[None])[3].item() == (step == step_count)
    assert single_env.metadata["render_fps"] == expected_env.metadata["render_fps"] / action_repeat


def test_termination_stops_repeat():
    actual_env = gymnasium.make(RACING_ID, frame_size=16, action_repeat=50)
    expected_env = wrappers.RepeatAction(gymnasium.make(RACING_ID, frame_size=16), 50)
    actual_env.reset(seed=0)
    result = expected_env.reset(seed=0)
    while "lap_finished" not in result[-1]:
        result = actual_env.step(np.float32([0, 0.3, 0]))
        assert_steps_equal(result, expected_env.step(np.float32([0, 0.3, 0])))
    assert result[2:4] == (True, False) and result[1] < -90


def test_grayscale_equals_wrapper_where_rounding_matters():
    colors = np.stack(np.meshgrid(np.arange(256), np.arange(256), np.arange(0, 256, 5)), -1).reshape(-1, 3)
    integral_colors = colors[colors @ (2125, 7154, 721) % 10_000 == 0].astype(np.uint8)[None, None]
    actual = np.empty(integral_colors.shape[:3], np.uint8)
    convert_to_grayscale(integral_colors, actual)
    expected = wrappers.GrayscaleObservation(gymnasium.make(MAZE_ID)).observation(integral_colors)
    np.testing.assert_array_equal(actual, expected)


def test_grayscale_does_not_depend_on_chunks_or_threads():
    actual_env = gymnasium.make_vec(RACING_ID, 70, grayscale=True, num_threads=2)
    expected_env = wrappers.vector.GrayscaleObservation(gymnasium.make_vec(RACING_ID, 70))
    np.testing.assert_array_equal(actual_env.reset(seed=0)[0], expected_env.reset(seed=0)[0])


@pytest.mark.parametrize("frame_size", [9, 32, 48])
@pytest.mark.parametrize(("env_id", "row_count", "max_error"), [(RACING_ID, 84, 1), (MAZE_ID, 64, 10)])
def test_frame_size_approximates_resized_view(env_id, row_count, max_error, frame_size):
    actual_env = gymnasium.make(env_id, frame_size=frame_size, action_repeat=60)
    expected_env = wrappers.TransformObservation(
        gymnasium.make(env_id, action_repeat=60),
        lambda frame: resize_by_area(frame[:row_count], frame_size),
        gymnasium.spaces.Box(0, 255, (frame_size, frame_size, 3), np.uint8),
    )
    assert actual_env.observation_space == expected_env.observation_space
    actual_env.reset(seed=0)
    expected_env.reset(seed=0)
    (action,) = sample_actions(actual_env, 1)
    assert np.abs(actual_env.step(action)[0].astype(int) - expected_env.step(action)[0]).mean() < max_error


def test_state_pixels_ignore_observation_options():
    env = gymnasium.make(RACING_ID, frame_size=32, grayscale=True, render_mode="state_pixels")
    env.reset(seed=0)
    np.testing.assert_array_equal(env.render(), gymnasium.make(RACING_ID).reset(seed=0)[0])


@pytest.mark.parametrize("device", ["cpu", torch.device("cpu")])
@pytest.mark.parametrize("env_id", ENV_IDS)
def test_device_returns_equal_tensors(env_id, device):
    options = {"max_episode_steps": 2, "autoreset_mode": AutoresetMode.SAME_STEP}
    actual_env = pickle.loads(pickle.dumps(gymnasium.make_vec(env_id, 3, device=device, **options)))
    expected_env = gymnasium.make_vec(env_id, 3, **options)
    assert torch.equal(actual_env.reset(seed=0)[0], torch.from_numpy(expected_env.reset(seed=0)[0]))
    for actions in sample_actions(actual_env, 2):
        *tensors, infos = actual_env.step(torch.from_numpy(actions).requires_grad_())
        *arrays, expected_infos = expected_env.step(actions)
        torch.testing.assert_close(tensors, list(map(torch.from_numpy, arrays)), rtol=0, atol=0)
    assert torch.equal(infos["final_obs"][2], torch.from_numpy(expected_infos["final_obs"][2]))


def test_racing_pose_and_speed_agree_with_displacement():
    env = gymnasium.make_vec(RACING_ID, 8, frame_size=8)
    infos = env.reset(seed=0)[1]
    actions = np.tile([-0.3, 0.05, 0], (8, 1))  # A slow, full circle to the left.
    yaws = []
    for _ in range(400):
        previous_infos = infos
        infos = env.step(actions)[4]
        yaws.append(infos["pose"][:, 2])
    velocities = 50 * (infos["pose"] - previous_infos["pose"])[:, :2] @ (1, 1j)
    np.testing.assert_allclose(abs(velocities), infos["speed"], rtol=0.02)
    assert abs(np.angle(velocities / np.exp(1j * np.radians(yaws[-1])), deg=True)).max() < 15
    assert -180 < np.min(yaws) < -175 and 175 < np.max(yaws) <= 180


@pytest.mark.parametrize("env_count", [None, 3])
@pytest.mark.parametrize(
    ("env_id", "options"), [(RACING_ID, {"domain_randomize": True}), (MAZE_ID, {"generated": True})]
)
def test_loaded_state_replays_episodes_and_later_resets(env_id, options, env_count):
    options = options | {"action_repeat": 20, "time_limit": 100 if env_count is None else 200, "max_episode_steps": 6}
    env, fresh_env = (create_env(env_id, env_count, **options).unwrapped for _ in range(2))
    actions = sample_actions(env, 12)
    env.reset(seed=0)
    for action in actions[: 2 if env_count is None else 6]:  # The batch is saved with its autoreset pending.
        observation, *_, info = env.step(action)
    state = env.get_state()
    expected = [*map(env.step, actions), env.reset()]
    assert any(np.any(result[3]) for result in expected[:-1])
    for each_env, each_state in ((env, state), (fresh_env, pickle.loads(pickle.dumps(state))), (env, state)):
        assert data_equivalence(each_env.load_state(each_state), (observation, info), exact=True)
        assert data_equivalence([*map(each_env.step, actions), each_env.reset()], expected, exact=True)
        assert each_env.np_random_seed == (0 if env_count is None else (0, 1, 2))


def test_invalid_state_is_rejected_and_changes_nothing():
    def create_state(env_id, env_count):
        env = create_env(env_id, env_count).unwrapped
        with pytest.raises(gymnasium.error.ResetNeeded):
            env.get_state()
        env.reset(seed=5)
        return env.get_state()

    env = gymnasium.make_vec(RACING_ID, 2)
    expected = env.reset(seed=0)
    other_state = create_state(RACING_ID, 2)
    for state, message in [
        (None, "state is None; expected a dict"),
        (create_state(MAZE_ID, 2), "state has the keys"),
        (create_state(RACING_ID, None), "state has the keys"),
        (create_state(RACING_ID, 3), r"state\['cars'\] has shape \(3,\); expected \(2,\)"),
        (other_state | {"laps": np.zeros(2)}, r"state\['laps'\] is array"),
        (other_state | {"rngs": [1, 2]}, "expected a list of 2 Generator"),
    ]:
        with pytest.raises(MindseyeError, match=message):
            env.load_state(state)
    assert data_equivalence(env.load_state(env.get_state()), expected, exact=True)


@pytest.mark.parametrize("env_count", [None, 2])
@pytest.mark.parametrize(("env_id", "name"), [(RACING_ID, "pose"), (MAZE_ID, "randomize")])
def test_unknown_reset_option_is_rejected(env_id, name, env_count):
    env = create_env(env_id, env_count)
    with pytest.raises(MindseyeError, match=f"options has the unknown key '{name}'; expected only"):
        env.reset(options={name: 1})
    with pytest.raises(MindseyeError, match="options is 3; expected a dict"):
        env.reset(options=3)


@pytest.mark.parametrize("env_count", [None, 2])
@pytest.mark.parametrize("env_id", ENV_IDS)
def test_invalid_option_is_reported_with_name_and_value(env_id, env_count, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name, values in {
        "frame_size": [7, 2000, 64.5, (64, 64), True],
        "grayscale": ["no", None, 1],
        "action_repeat": [0, 1.5, None],
        "time_limit": [0, "long"],
        "device": ["gpu", "cuda", 0],
    }.items():
        for value in values:
            with pytest.raises(MindseyeError, match=r"\A[^\n]*; expected [^\n]*\Z") as raised:
                create_env(env_id, env_count, **{name: value})
            assert str(raised.value).startswith(f"{name} is {value!r}")


def test_sb3_env_has_grayscale_channel_and_rejects_device():
    options = {"frame_size": 40, "grayscale": True, "action_repeat": 4, "time_limit": 4}
    env = BatchedVecEnv(RACING_ID, 2, **options)
    assert is_image_space(env.observation_space) and env.reset().shape == (2, 40, 40, 1)
    observations, _, _, infos = env.step(np.zeros((2, 3)))
    assert observations[0].shape == infos[0]["terminal_observation"].shape == (40, 40, 1)
    assert infos[0]["TimeLimit.truncated"]
    with pytest.raises(MindseyeError, match="device is 'cpu'"):
        BatchedVecEnv(RACING_ID, 2, device="cpu")


def test_ppo_example_evaluation_does_not_affect_training(monkeypatch, capsys):
    path = str(Path(__file__).parents[1] / "examples/ppo_pixels.py")
    flags = ["--iterations=3", "--num-envs=2", "--num-steps=16", "--action-repeat=40", "--learning-rate=0.01"]
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    curves = []
    for interval in (1, 3):
        monkeypatch.setattr(sys, "argv", [path, *flags, f"--evaluate-every={interval}"])
        with torch.random.fork_rng(devices=[]):
            runpy.run_path(path, run_name="__main__")
        curves.append([line.split(",")[2] for line in capsys.readouterr().out.splitlines()[1:]])
    assert [len(curve) for curve in curves] == [4, 2]
    assert curves[0][0] != curves[0][-1] == curves[1][-1]

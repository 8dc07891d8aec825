"""The built-in Gymnasium environments, compared with CarRacing-v3 and SyncVectorEnv."""

import warnings

import gymnasium
import numpy as np
import pytest
from conftest import requires_box2d
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode
from racing_helpers import follow_road

from mindseye import MindseyeError

RACING_ID = "mindseye:mindseye/CarRacing-v0"
MAZE_ID = "mindseye:mindseye/Maze-v0"
ENV_VARIANTS = [
    (RACING_ID, {}),
    (RACING_ID, {"continuous": False, "domain_randomize": True}),
    (RACING_ID, {"lap_complete_percent": 0.0068}),  # Some tracks finish at once, which tests `terminated`.
    (MAZE_ID, {}),
    (MAZE_ID, {"generated": True, "max_turn": 200}),
    (RACING_ID, {"frame_size": 40, "grayscale": True, "action_repeat": 3, "time_limit": 14}),
]


@pytest.mark.parametrize(("env_id", "options"), ENV_VARIANTS[:2] + ENV_VARIANTS[3:])
def test_check_env(env_id, options):
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings(
            "ignore", ".*symmetric and normalized"
        )  # CarRacing-v3's action space gives the same warning.
        check_env(gymnasium.make(env_id, **options).unwrapped)


@pytest.mark.parametrize("autoreset_mode", AutoresetMode)
@pytest.mark.parametrize(("env_id", "options"), ENV_VARIANTS)
def test_vector_env_matches_sync_vector_env_in_each_autoreset_mode(env_id, options, autoreset_mode):
    options = options | {"num_envs": 10, "max_episode_steps": 7}
    actual_env = gymnasium.make_vec(env_id, autoreset_mode=autoreset_mode, num_threads=2, **options)
    expected_env = gymnasium.make_vec(
        env_id, vectorization_mode="sync", vector_kwargs={"autoreset_mode": autoreset_mode}, **options
    )
    assert actual_env.observation_space == expected_env.observation_space
    assert actual_env.action_space == expected_env.action_space
    assert actual_env.metadata["autoreset_mode"] == autoreset_mode
    assert not isinstance(actual_env, gymnasium.vector.SyncVectorEnv)
    assert data_equivalence(actual_env.reset(seed=3), expected_env.reset(seed=3), exact=True)
    actual_env.action_space.seed(0)
    for step in range(30):
        actions = actual_env.action_space.sample()
        result = actual_env.step(actions)
        assert data_equivalence(result, expected_env.step(actions), exact=True)
        reset_mask = (result[2] | result[3]) * (autoreset_mode == AutoresetMode.DISABLED) | (np.arange(10) == step - 8)
        if reset_mask.any():
            assert data_equivalence(
                *(env.reset(options={"reset_mask": reset_mask}) for env in (actual_env, expected_env)), exact=True
            )


@pytest.mark.parametrize("thread_count", [2, 3, 100])
def test_observations_do_not_depend_on_thread_count(thread_count):
    single_threaded, multithreaded = (
        gymnasium.make_vec(RACING_ID, 37, num_threads=count).reset(seed=0)[0] for count in (1, thread_count)
    )
    assert np.array_equal(single_threaded, multithreaded)


@pytest.mark.parametrize("options", [{}, {"domain_randomize": True}, {"continuous": False}])
@requires_box2d
def test_racing_matches_car_racing_v3(options):
    actual_env, expected_env = (
        gymnasium.make(env_id, render_mode="rgb_array", **options) for env_id in (RACING_ID, "CarRacing-v3")
    )
    assert actual_env.observation_space == expected_env.observation_space
    assert actual_env.action_space == expected_env.action_space
    for seed in (4, None):  # The second episode continues with the first one's RNG.
        assert actual_env.reset(seed=seed)[1].keys() == {"pose", "speed", *expected_env.reset(seed=seed)[1]}
        for step in range(70):
            scripted_action = follow_road(actual_env.unwrapped._adapter.batched_env, offset=3).astype(np.float32)
            action = scripted_action if options.get("continuous", True) else [3, 3, 3, 1, 3, 3, 2, 0, 4][step // 2 % 9]
            (frame, reward, *flags_and_info) = actual_env.step(action)
            (expected_frame, expected_reward, *expected_flags_and_info) = expected_env.step(action)
            info = flags_and_info[2]
            hull = expected_env.unwrapped.car.hull
            x, y, yaw = info.pop("pose")
            assert (x, y) == pytest.approx(tuple(hull.position), abs=0.1)
            assert np.exp(1j * np.radians(yaw)) == pytest.approx(complex(*hull.GetWorldVector((0, 1))), abs=0.02)
            assert info.pop("speed") == pytest.approx(hull.linearVelocity.length, abs=0.2)
            assert reward == pytest.approx(expected_reward) and flags_and_info == expected_flags_and_info
            errors = np.abs(frame.astype(int) - expected_frame)
            assert errors[:84].mean() < 1 and errors[84:, 12:].mean() < 1 and errors[84:, :12].mean() < 20
    assert np.abs(actual_env.render().astype(int) - expected_env.render()).mean() < 2


@pytest.mark.parametrize("fraction", [0.001, 0.005, 0.008, 0.5])
@pytest.mark.parametrize("seed", [0, 1, 2])
@requires_box2d
def test_lap_complete_percent_matches_car_racing_v3(fraction, seed):
    results = []
    for env_id in (RACING_ID, "CarRacing-v3"):
        env = gymnasium.make(env_id, lap_complete_percent=fraction)
        env.reset(seed=seed)
        _, _, terminated, truncated, info = env.step(np.zeros(3, np.float32))
        results.append((terminated, truncated, info.get("lap_finished")))
    assert results[0] == results[1]


def test_finished_lap_terminates_beyond_default_time_limit():
    env = gymnasium.make(RACING_ID, max_episode_steps=3000)
    env.reset(seed=0)
    for step_count in range(1, 3001):  # noqa: B007
        _, _, terminated, truncated, info = env.step(follow_road(env.unwrapped._adapter.batched_env, speed=30))
        if terminated or truncated:
            break
    assert step_count > 1000 and (terminated, truncated, info["lap_finished"]) == (True, False, True)


def test_maze_accepts_and_reports_pose(tmp_path):
    (tmp_path / "maze.txt").write_text("+-+-+\n|   |\n+-+-+\n")
    env = gymnasium.make(MAZE_ID, layouts=[tmp_path / "maze.txt"], max_turn=50)
    assert env.reset(options={"pose": (16.125, 60.5, 90)})[1]["pose"].tolist() == [16.125, 60.5, 90]
    assert env.step([5, 0])[4]["pose"] == pytest.approx([16.125, 60.5, 90 - 50 * 8 * 0.1056])
    assert [env.step([0, 0])[3] for _ in range(374)] == [False] * 373 + [True]
    for pose, expected_message in [
        ((5, 50, 0), "wall"),
        ((250, 50, 0), "outside"),
        ((np.nan, 1, 1), "finite"),
        ("ab", "three"),
    ]:
        with pytest.raises(MindseyeError, match=expected_message):
            env.reset(options={"pose": pose})


@pytest.mark.parametrize(("env_id", "options"), ENV_VARIANTS[:2] + ENV_VARIANTS[3:4])
def test_invalid_actions_are_rejected(env_id, options):
    single_env = gymnasium.make(env_id, disable_env_checker=True, **options)
    vector_env = gymnasium.make_vec(env_id, 2, **options)
    with pytest.raises(gymnasium.error.ResetNeeded):
        vector_env.step(vector_env.action_space.sample())
    for env in (single_env, vector_env):
        env.reset(seed=0)
        for action in (np.full(env.action_space.shape, np.nan), np.zeros(7)):
            with pytest.raises(MindseyeError):
                env.step(action)

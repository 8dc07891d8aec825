"""The racing environment, compared with Gymnasium's CarRacing-v3."""

import numpy as np
import pytest
from racing_helpers import (
    FIRST_ENV_INDICES,
    copy_car_state,
    create_reference_env,
    drive_straight,
    find_nearest_tile,
    follow_road,
)

from mindseye.config.settings import Settings
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.racing.car import get_hull_origin
from mindseye.envs.racing.env import BatchedRacingEnv
from mindseye.envs.racing.track import CURB_WIDTH, ROAD_HALF_WIDTH
from mindseye.envs.registry import build_interface


def create_env_pair(seed, render=False):
    env = BatchedRacingEnv()
    env.reset([seed])
    return env, *create_reference_env(seed, render)


def test_tracks_curbs_and_start_poses_match_for_200_seeds():
    for seed in [*range(100), *range(10**9, 10**9 + 100)]:
        env, reference_env, _ = create_env_pair(seed)
        tiles = env.tracks[0, : env.laps["tile_count"][0]]
        actual_track = np.stack([tiles["heading"], tiles["x"], tiles["y"]], 1)
        np.testing.assert_allclose(actual_track, np.array(reference_env.unwrapped.track)[:, 1:], rtol=0, atol=1e-9)

        curbs = tiles[tiles["curb_side"] != 0]
        outer_x = curbs["x"] + curbs["curb_side"] * (ROAD_HALF_WIDTH + CURB_WIDTH) * curbs["right_x"]
        expected_outer_x = [corners[1][0] for corners, color in reference_env.unwrapped.road_poly if color[0] == 255]
        np.testing.assert_allclose(outer_x, expected_outer_x, rtol=0, atol=1e-9)

        hull = reference_env.unwrapped.car.hull
        start_pose = [*get_hull_origin(env.cars[0]), env.cars["heading"][0]]
        np.testing.assert_allclose(start_pose, [*hull.position, hull.angle], rtol=0, atol=1e-3)
        assert env.laps["visited_count"][0] == reference_env.unwrapped.tile_visited_count


def create_random_driver(rng):
    action = np.zeros(3)

    def compute_action(env):
        if rng.random() < 0.06:
            action[:] = rng.uniform(-1, 1), rng.random() < 0.8, rng.choice([0, 0, 0, 0, 0.3, 1])
        return action

    return compute_action


@pytest.fixture(scope="module")
def step_errors():
    """Return the errors and regime masks of single steps that start from Box2D's state."""
    rows = []
    for seed in range(12):
        env, reference_env, _ = create_env_pair(seed)
        rng = np.random.default_rng(seed)
        drivers = [
            lambda env: follow_road(env, 75),
            create_random_driver(rng),
            lambda env, rng=rng: drive_straight(env, rng.normal(0, 0.01)),
        ]
        hull = reference_env.unwrapped.car.hull
        wheels = reference_env.unwrapped.car.wheels
        car = env.cars[0]
        for _ in range(600):
            copy_car_state(reference_env, env)
            action = drivers[seed % 3](env)
            env.step(FIRST_ENV_INDICES, action[None], 1)
            terminated = reference_env.step(action)[2]
            rows.append(
                {
                    "velocity": np.hypot(*(hull.linearVelocity - (car["vx"], car["vy"]))),
                    "yaw_rate": abs(hull.angularVelocity - car["yaw_rate"]),
                    "position": np.hypot(*(hull.worldCenter - (car["x"], car["y"]))),
                    "steering": abs(wheels[0].joint.angle - (car["wheel_heading"][0] - car["heading"])),
                    "contacts": sum(
                        bool(wheel.tiles) != car["on_road"][wheel_index] for wheel_index, wheel in enumerate(wheels)
                    ),
                    "all": True,
                    "slide": abs(hull.GetLocalVector(hull.linearVelocity)[0]) > 10,
                    "grass": not any(wheel.tiles for wheel in wheels),
                    "top speed": hull.linearVelocity.length > 99.9,
                    "full lock": abs(wheels[0].joint.angle) > 0.4,
                }
            )
            if terminated:
                break
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


@pytest.mark.parametrize("regime", ["all", "slide", "grass", "top speed", "full lock"])
def test_single_step_matches_box2d(step_errors, regime):
    regime_mask = step_errors[regime]
    assert regime_mask.sum() > 100
    for name in ("velocity", "yaw_rate", "position", "steering"):
        median, percentile_99 = np.percentile(step_errors[name][regime_mask], [50, 99])
        print(f"{regime}, {regime_mask.sum()} frames, {name}: median {median:.1e}, 99th percentile {percentile_99:.1e}")
        assert median <= 1e-5
        assert percentile_99 <= 1e-2


def test_wheel_contacts_match_box2d(step_errors):
    print(f"{step_errors['contacts'].sum()} of {4 * len(step_errors['contacts'])} contacts differ")
    assert step_errors["contacts"].sum() <= 1


def test_slow_trajectory_matches_without_state_copying():
    env, reference_env, _ = create_env_pair(3)
    for _ in range(300):
        action = follow_road(env, 40)
        env.step(FIRST_ENV_INDICES, action[None], 1)
        reference_env.step(action)
    np.testing.assert_allclose(
        get_hull_origin(env.cars[0]), tuple(reference_env.unwrapped.car.hull.position), atol=0.05
    )


def run_both_envs(seed, driver):
    """Assert equal rewards and end flags at every step. Return the environment, the rewards and the last info."""
    env, reference_env, _ = create_env_pair(seed)
    rewards = []
    while True:
        copy_car_state(reference_env, env)
        action = driver(env)
        step = env.step(FIRST_ENV_INDICES, action[None], 1)
        _, reward, terminated, truncated, info = reference_env.step(action)
        assert step.rewards[0] == pytest.approx(reward, abs=1e-9)
        assert step.done[0] == (terminated or truncated)
        rewards.append(reward)
        if step.done[0]:
            assert env.get_outcomes()["laps_finished"][0] == info.get("lap_finished", False)
            return env, rewards, info


def test_finished_lap_returns_1000_minus_time_penalty():
    _, rewards, info = run_both_envs(3, lambda env: follow_road(env, 55))
    assert info["lap_finished"]
    assert sum(rewards) == pytest.approx(1000 - 0.1 * len(rewards))


def test_missed_tile_prevents_lap_completion():
    def drive_around_tiles(env):
        return follow_road(env, 55, offset=10 * (175 < find_nearest_tile(env) < 185))

    env, rewards, info = run_both_envs(3, drive_around_tiles)
    tiles = env.tracks[0, : env.laps["tile_count"][0]]
    assert tiles["visited"][-1] and 0 < (~tiles["visited"]).sum() < 14  # 95% of the tiles do not complete a lap.
    assert len(rewards) == 1000 and info == {}


def test_leaving_playfield_gives_reward_minus_100():
    _, rewards, info = run_both_envs(1, drive_straight)
    assert rewards[-1] == -100 and info == {"lap_finished": False}


@pytest.mark.parametrize(
    ("seed", "frame_count", "driver_name"), [(0, 260, "road"), (7, 150, "random"), (1, 400, "off road")]
)
def test_mean_pixel_error_is_at_most_1(seed, frame_count, driver_name):
    env, reference_env, observation = create_env_pair(seed, render=True)
    drivers = {
        "road": follow_road,
        "random": create_random_driver(np.random.default_rng(seed)),
        "off road": drive_straight,
    }
    errors = []
    for _ in range(frame_count):
        copy_car_state(reference_env, env)
        full_size_frame = env.render_rectangle(FIRST_ENV_INDICES, 84, 96)[0].astype(int)
        downsampled_frame = env.render_frames(FIRST_ENV_INDICES, 64)[0].astype(int)
        expected_frame = build_interface(EnvConfig("racing"), Settings()).frame(observation)
        full_size_error = np.abs(full_size_frame - observation[:84]).mean()
        errors.append((full_size_error, np.abs(downsampled_frame - expected_frame).mean()))
        action = drivers[driver_name](env)
        env.step(FIRST_ENV_INDICES, action[None], 1)
        observation, _, terminated, _, _ = reference_env.step(action)
        if terminated:
            break
    full_size_error, downsampled_error = np.array(errors).T
    print(f"96x84: mean {full_size_error.mean():.2f}, worst {full_size_error.max():.2f}")
    print(f"64x64: mean {downsampled_error.mean():.2f}")
    assert full_size_error.max() <= 1
    assert downsampled_error.mean() <= 1  # Gymnasium's frame is downsampled twice, so it is slightly blurrier.

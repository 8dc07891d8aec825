import numpy as np
import pytest
from racing_helpers import FIRST_ENV_INDICES, follow_road

from mindseye import MindseyeError
from mindseye.envs.agent_interface import resize_by_area
from mindseye.envs.racing.env import BatchedRacingEnv
from mindseye.envs.racing.raster import LOWER_LAYER, add_quad, create_canvas
from mindseye.envs.racing.track import MAX_TILES, find_next_near_tile


def test_seed_determines_episode_at_any_env_index():
    actions = np.random.default_rng(0).uniform([-0.3, 0, -2], [0.3, 1, 0.5], (120, 3))

    def run_episode(env, seeds, env_index):
        env.reset(seeds)
        env_indices = np.arange(len(seeds))
        rewards = [env.step(env_indices, np.tile(action, (len(seeds), 1)), 2).rewards[env_index] for action in actions]
        return rewards, env.render_frames(env_indices, 64)[env_index].tobytes()

    reused_env = BatchedRacingEnv()
    assert (
        run_episode(BatchedRacingEnv(), [5], 0)
        == run_episode(reused_env, [1, 2, 5], 2)
        == run_episode(reused_env, [5, 5], 1)
    )
    assert run_episode(reused_env, [6], 0) != run_episode(reused_env, [5], 0)


def test_no_tile_is_skipped_at_top_speed():
    env = BatchedRacingEnv()
    env.reset([0])
    tiles = env.tracks[0, : env.laps["tile_count"][0]]
    # Replace the track with a straight line ahead of the car.
    heading = env.cars["heading"][0]
    distances = 3.5 * np.arange(len(tiles))
    tiles["x"] = tiles["x"][0] - distances * np.sin(heading)
    tiles["y"] = tiles["y"][0] + distances * np.cos(heading)
    tiles["right_x"] = np.cos(heading)
    tiles["right_y"] = np.sin(heading)
    speeds = []
    while not env.step(FIRST_ENV_INDICES, np.array([[0, 1, 0]]), 1).done[0]:
        speeds.append(np.hypot(env.cars["vx"][0], env.cars["vy"][0]))
    assert sum(speed > 99.9 for speed in speeds) > 50
    assert tiles["visited"][: tiles["visited"][:-1].nonzero()[0].max()].all()


def test_near_tile_search_finds_every_tile():
    env = BatchedRacingEnv()
    rng = np.random.default_rng(0)
    env.reset(np.arange(2000))
    assert env.laps["tile_count"].max() < 0.8 * MAX_TILES
    for track, tile_count in zip(env.tracks, env.laps["tile_count"], strict=True):
        tiles = track[:tile_count]
        target_index = rng.choice([0, rng.integers(tile_count)])
        fraction = rng.random()
        offset = rng.choice([-1, 1]) * 40 / 6
        end_tiles = tiles[[target_index, target_index - 1]]
        x, y = (
            np.dot([fraction, 1 - fraction], end_tiles[axis] + offset * end_tiles[f"right_{axis}"]) for axis in "xy"
        )
        index = -1
        while index < target_index:
            index = find_next_near_tile(tiles, index + 1, x, y, 0.0)
        assert index == target_index


def test_raster_coverage_matches_point_sampling():
    rng = np.random.default_rng(0)
    y, x = (np.mgrid[: 12 * 32, : 16 * 32] + 0.5) / 32
    for _ in range(60):
        angles = np.sort(rng.uniform(0, 2 * np.pi, 4))
        corners = rng.uniform(-2, 18, 2) + rng.uniform(0.5, 20) * np.stack([np.cos(angles), np.sin(angles)], 1)
        canvas = create_canvas(12, 16)
        add_quad(canvas, LOWER_LAYER, tuple(map(tuple, corners)), 1.0, 0.0)
        inside = np.ones(x.shape, bool)
        for (x0, y0), (x1, y1) in zip(corners, np.roll(corners, -1, 0), strict=True):
            inside &= (x1 - x0) * (y - y0) - (y1 - y0) * (x - x0) > 0
        expected = inside.reshape(12, 32, 16, 32).mean((1, 3))
        np.testing.assert_allclose(canvas[:12, LOWER_LAYER].cumsum(0), expected, atol=0.03)


def test_downsampled_preview_matches_frame():
    env = BatchedRacingEnv()
    env.reset([2])
    for _ in range(30):
        env.step(FIRST_ENV_INDICES, follow_road(env)[None], 8)
        downsampled = resize_by_area(env.render_preview(0), 64).astype(int)
        assert np.abs(downsampled - env.render_frames(FIRST_ENV_INDICES, 64)[0]).mean() < 0.5


@pytest.mark.parametrize(
    ("env_indices", "actions", "expected_message"),
    [
        ([0], [[0, np.nan, 0]], "NaN"),
        ([0], [[0, 1]], "shape"),
        ([1], [[0, 0, 0]], "env_indices"),
        ([-1], [[0, 0, 0]], "env_indices"),
    ],
)
def test_step_rejects_invalid_indices_and_actions(env_indices, actions, expected_message):
    env = BatchedRacingEnv()
    env.reset([0])
    with pytest.raises(MindseyeError, match=expected_message):
        env.step(env_indices, actions, 1)

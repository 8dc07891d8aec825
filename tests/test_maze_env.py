import json

import numpy as np
import pytest
from conftest import DMLAB_RECORDINGS

from mindseye.config.settings import Settings
from mindseye.envs.agent_interface import resize_by_area
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.maze.baselines import compute_baseline_scores
from mindseye.envs.maze.env import BatchedMazeEnv
from mindseye.envs.maze.layout import load_shipped_layouts, parse_layout
from mindseye.envs.registry import build_interface

CORRIDOR_LAYOUT = "+-+-+-+-+\n|       |\n+-+-+-+-+\n"
SKY_COLOR = (150, 224, 255)
FIRST_ENV_INDICES = np.array([0])


def create_corridor_env(x, y, yaw):
    env = BatchedMazeEnv((CORRIDOR_LAYOUT,))
    env.reset([0])
    env.players[0] = x, y, yaw, 0, 0
    env.cells["visited"] = env.cells["apple"] = False
    env.cells["visited"][0, 0, int(x // 100)] = True
    return env


def get_wall_segments(layout):
    """Return the walls' endpoints, with shape (walls, 2 endpoints, 2 coordinates)."""
    south = np.argwhere(layout.horizontal)[:, ::-1]
    west = np.argwhere(layout.vertical)[:, ::-1]
    return 100.0 * np.concatenate([south[:, None] + [[0, 0], [1, 0]], west[:, None] + [[0, 0], [0, 1]]])


def compute_chebyshev_distance(points, segments):
    """Return the Chebyshev distance from each point to its nearest segment."""
    gaps = np.maximum(segments.min(1) - points[:, None], points[:, None] - segments.max(1))
    return gaps.max(-1).min(-1)


@pytest.mark.skipif(not DMLAB_RECORDINGS.is_dir(), reason="DeepMind Lab's recordings are not part of the project")
def test_step_matches_dmlab_recordings():
    errors = []
    for path in sorted(DMLAB_RECORDINGS.glob("*.json")):
        recording = json.loads(path.read_text())
        env = BatchedMazeEnv((path.with_suffix(".txt").read_text(),))
        env.reset([0])
        for episode in recording["episodes"]:
            x, y, yaw, forward_speed, lateral_speed = episode["start"]
            for turn, forward, *next_state, _, contact in episode["steps"]:
                velocity = complex(forward_speed, lateral_speed) * np.exp(1j * np.radians(yaw))
                env.players[0] = x, y, yaw, round(velocity.real), round(velocity.imag)
                env.step(FIRST_ENV_INDICES, [[turn, forward]], 1)
                x, y, yaw, forward_speed, lateral_speed = next_state
                assert abs((env.players["yaw"][0] - yaw + 180) % 360 - 180) < 0.1
                if contact != "picture":
                    errors.append(np.hypot(env.players["x"][0] - x, env.players["y"][0] - y))
    median, percentile_99 = np.percentile(errors, [50, 99])
    print(f"{len(errors)} decisions: median {median:.2f}, 99th percentile {percentile_99:.2f}")
    assert len(errors) > 500 and median <= 0.5 and percentile_99 <= 3


@pytest.mark.parametrize("layout_text", load_shipped_layouts()[:2], ids=["small", "medium"])
def test_player_never_crosses_wall(layout_text):
    env = BatchedMazeEnv((layout_text,))
    rng = np.random.default_rng(0)
    env_indices = np.arange(48)
    walls = get_wall_segments(parse_layout(layout_text))
    scales = rng.choice([0, 10, 60, 512, 1e9], len(env_indices))
    env.reset(env_indices)
    min_distance = np.inf
    for _ in range(375):
        previous_positions = np.column_stack([env.players["x"], env.players["y"]])
        env.step(env_indices, np.column_stack([scales * rng.uniform(-1, 1, 48), rng.uniform(-0.1, 1, 48)]), 1)
        positions = np.column_stack([env.players["x"], env.players["y"]])
        min_distance = min(min_distance, compute_chebyshev_distance(positions, walls).min())
        for fraction in (0.25, 0.5, 0.75):  # A decision moves at most 45 units, so no wall fits between these points.
            points = previous_positions + fraction * (positions - previous_positions)
            assert compute_chebyshev_distance(points, walls).min() > 6
    assert min_distance == 16.125


def test_rewards_follow_equation_2_4():
    env = create_corridor_env(50, 50, 0)
    assert env.step(FIRST_ENV_INDICES, [[0.4, 0]], 1).rewards[0] == 0  # A turn of under 1 pixel counts as 0.
    assert (
        env.step(FIRST_ENV_INDICES, [[5, -1]], 1).rewards[0]
        == env.step(FIRST_ENV_INDICES, [[-5, -1]], 1).rewards[0]
        == -0.2
    )
    steps = [env.step(FIRST_ENV_INDICES, [[0, 1]], 1) for _ in range(372)]
    assert sum(step.rewards[0] for step in steps) == pytest.approx(3 - 0.2 * 369)
    assert [step.done[0] for step in steps] == [False] * 371 + [True]
    assert env.get_outcomes()["cells_visited"][0] == 4
    assert 360 < env.get_outcomes()["wall_contacts"][0] < 366  # The far wall is 8 decisions away.


def test_dead_zone_maps_small_turns_to_zero():
    settings = Settings(max_turn=100, turn_dead_zone=0.2)
    actions = build_interface(EnvConfig("maze"), settings).to_env_actions(np.array([[-0.2, -1], [0.6, 1], [-1, 1]]))
    np.testing.assert_allclose(actions, [[0, -1], [50, 1], [-100, 1]])
    rest_interface = build_interface(EnvConfig("maze"), Settings(max_turn=100, turn_dead_zone=0, rest_stops_turn=True))
    np.testing.assert_allclose(
        rest_interface.to_env_actions(np.array([[1, 0], [1, -0.25], [1, -0.5]]))[:, 0], [100, 50, 0]
    )


def test_skyline_matches_brute_force_ray_casting():
    layout_text = load_shipped_layouts()[1]
    env = BatchedMazeEnv((layout_text,))
    rng = np.random.default_rng(0)
    start, end = np.moveaxis(get_wall_segments(parse_layout(layout_text)) @ [1, 1j], 1, 0)
    env.reset(np.arange(30))
    env.cells["apple"] = False
    env.step(np.arange(30), np.column_stack([rng.uniform(-40, 40, 30), np.ones(30)]), 3)
    for player, frame in zip(env.players, env.render_frames(np.arange(30), 200), strict=True):
        camera_position = complex(player["x"], player["y"])
        rays = (np.exp(1j * np.radians(player["yaw"])) * (1 - 1j * np.linspace(-0.995, 0.995, 200)))[:, None]
        determinant = (rays.conj() * (end - start)).imag
        depth = ((start - camera_position).conj() * (end - start)).imag / determinant
        segment_fraction = ((start - camera_position).conj() * rays).imag / determinant
        depth = np.where((depth > 0) & (segment_fraction >= 0) & (segment_fraction <= 1), depth, np.inf).min(1)
        expected = np.clip(100 * (1 - (100 - 51.125) / np.maximum(depth, 0.1)), 0, None)
        assert np.abs((frame == SKY_COLOR).all(-1).sum(0) - expected).max() <= 0.51


def test_textures_do_not_alias():
    """A 1-unit move changes a frame about as little as it changes a supersampled one."""
    env = BatchedMazeEnv(load_shipped_layouts())
    env_indices = np.arange(24)
    env.reset(env_indices)
    changes = []
    for render_frames in (
        lambda: env.render_frames(env_indices, 64),
        lambda: [resize_by_area(frame, 64) for frame in env.render_frames(env_indices, 512)],
    ):
        previous_frames = np.array(render_frames(), int)
        env.players["x"] += 1
        changes.append(np.abs(render_frames() - previous_frames).mean())
        env.players["x"] -= 1
    assert changes[0] < 1.2 * changes[1]


@pytest.mark.parametrize("layouts", [load_shipped_layouts(), ()], ids=["fixed", "generated"])
def test_seed_determines_episode_at_any_env_index(layouts):
    def run_episode(env, seeds, env_index):
        env.reset(seeds)
        env_indices = np.arange(len(seeds))
        rewards = [
            env.step(env_indices, np.tile([turn, 1], (len(seeds), 1)), 1).rewards[env_index] for turn in range(-40, 40)
        ]
        return rewards, env.render_frames(env_indices, 64)[env_index].tobytes()

    reused_env = BatchedMazeEnv(layouts)
    assert (
        run_episode(BatchedMazeEnv(layouts), [5], 0)
        == run_episode(reused_env, [9, 1, 2, 3, 5], 4)
        == run_episode(reused_env, [5, 5], 1)
    )
    assert run_episode(reused_env, [6], 0) != run_episode(reused_env, [5], 0)


def test_baseline_scores_have_expected_order():
    scores = compute_baseline_scores(BatchedMazeEnv(load_shipped_layouts()[:1]), np.arange(40))
    assert scores["still"] == {"mean": 0, "cells_visited": 1}
    assert scores["planner"]["cells_visited"] == 50
    assert scores["random"]["mean"] < scores["wall follower"]["mean"] < scores["planner"]["mean"]

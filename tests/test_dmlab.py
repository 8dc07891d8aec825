"""DeepMind Lab. Tests that require it are skipped if it is not installed."""

import importlib.util
import sys

import numpy as np
import psutil
import pytest
from conftest import DMLAB_RECORDINGS, TINY_FLAGS, get_cli_error

from mindseye.cli import main
from mindseye.envs.batched_env import Scenes
from mindseye.envs.dmlab.env import BatchedLabEnv, get_lab_layouts
from mindseye.envs.maze.env import BatchedMazeEnv
from mindseye.envs.maze.layout import parse_layout

requires_lab = pytest.mark.skipif(not importlib.util.find_spec("deepmind_lab"), reason="DeepMind Lab is not installed")
ENV_INDICES = np.arange(4)


@pytest.fixture(scope="module")
def lab_env():
    return BatchedLabEnv()


def get_positions(env):
    return env.players["x"] + 1j * env.players["y"]


def test_missing_module_error_links_to_installation(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepmind_lab", None)
    assert "github.com/google-deepmind/lab" in get_cli_error("train", "dmlab", "--out", tmp_path / "run")
    assert not list(tmp_path.iterdir())


@requires_lab
@pytest.mark.skipif(not DMLAB_RECORDINGS.is_dir(), reason="DeepMind Lab's recordings are not part of the project")
def test_extracted_layouts_match_recordings():
    assert get_lab_layouts() == tuple(
        parse_layout(path.read_text()).to_text() for path in sorted(DMLAB_RECORDINGS.glob("*.txt"))
    )


@requires_lab
def test_engine_matches_maze_env_and_opens_no_port(lab_env):
    maze_env = BatchedMazeEnv(get_lab_layouts())
    for env in (lab_env, maze_env):
        env.reset(ENV_INDICES)
        env.step(ENV_INDICES, np.tile([20, 1], (4, 1)), 2)
    assert np.abs(get_positions(lab_env) - get_positions(maze_env)).max() < 4
    sky_masks = [
        (np.abs(env.render_frames(ENV_INDICES, 64).astype(int) - (150, 224, 255)) < 8).all(-1)
        for env in (lab_env, maze_env)
    ]
    assert sky_masks[1].any() and (sky_masks[0] != sky_masks[1]).mean() < 0.02
    assert not psutil.Process().net_connections("inet")


@requires_lab
def test_reset_clears_previous_episode_state(lab_env):
    lab_env.reset(ENV_INDICES)
    start_positions = get_positions(lab_env)
    first_frames = lab_env.render_frames(ENV_INDICES, 64).astype(int)
    for _ in range(3):
        lab_env.step(ENV_INDICES, np.tile([30, 1], (4, 1)), 9)
        lab_env.reset(ENV_INDICES)
        assert not lab_env.step(ENV_INDICES, np.zeros((4, 2)), 1).rewards.any()
        assert np.abs(get_positions(lab_env) - start_positions).max() < 0.1
        # The engine's textures pulse with a clock that continues across resets.
        assert np.abs(lab_env.render_frames(ENV_INDICES, 64) - first_frames).mean() < 5


@requires_lab
def test_scene_rendering_matches_player_view(lab_env):
    lab_env.reset(ENV_INDICES)
    mazes = [lab_env._mazes[theme] for theme in lab_env.episode_states["theme"]]
    scenes = Scenes(lab_env.players, (lab_env.cells,), ENV_INDICES, lab_env.get_poses(ENV_INDICES))
    errors = np.abs(lab_env._render_scenes(scenes, mazes, 64).astype(int) - lab_env.render_frames(ENV_INDICES, 64))
    assert errors[:, :48].mean() < 0.2  # Lower rows may show an apple that the player has collected.


@requires_lab
@pytest.mark.parametrize("flags", [[], ["--train-in-simulator"]])
def test_train_prints_baselines(tmp_path, capsys, flags):
    main(["train", "dmlab", "--out", str(tmp_path), "--workers=1", *TINY_FLAGS, "--generations=1", *flags])
    assert "wall follower" in capsys.readouterr().out

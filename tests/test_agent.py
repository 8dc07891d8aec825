"""Loading agents, running them in Gymnasium, and the agent file format."""

import json
import pickle

import gymnasium
import numpy as np
import pytest
import safetensors.numpy
import torch
from conftest import requires_box2d, run_cli

import mindseye
from mindseye import MindseyeError
from mindseye.config.seeds import FIRST_TEST_SEED
from mindseye.envs.racing.env import BatchedRacingEnv
from mindseye.rollout.encoded_env import EncodedEnv
from mindseye.rollout.loop import run_rollout
from mindseye.storage import files
from mindseye.storage.agent_file import pack_agent, unpack_agent


@requires_box2d
def test_act_in_gymnasium_matches_evaluate(smoke_run):
    agent = mindseye.load(smoke_run.run_directory)
    env = gymnasium.make("CarRacing-v3")
    agent.act(np.zeros((96, 96, 3), np.uint8))  # reset() must discard the state of this call.
    agent.reset()
    observation, _ = env.reset(seed=FIRST_TEST_SEED)
    episode_return = 0.0
    done = False
    while not done:
        action = agent.act(observation)
        assert env.action_space.contains(action)
        observation, reward, terminated, truncated, _ = env.step(action)
        episode_return = episode_return + reward
        done = terminated or truncated
    result = run_cli(
        "evaluate", smoke_run.run_directory, "--env", "CarRacing-v3", "--episodes", 2, "--workers", 2, "--json"
    )
    score = json.loads(result.stdout)
    assert score["returns"][0] == pytest.approx(episode_return)
    assert score["mean"] > 100 and "laps_finished" in score


@pytest.mark.parametrize("frame", [np.zeros((64, 64, 3), np.uint8), np.zeros((96, 96, 3), np.float32)])
def test_act_rejects_wrong_observation_shape_or_dtype(smoke_run, frame):
    with pytest.raises(MindseyeError, match=r"expected .*\(96, 96, 3\)"):
        mindseye.load(smoke_run.run_directory).act(frame)


def test_timeout_penalty_preserves_full_episode_return(smoke_run):
    agent = mindseye.load(smoke_run.run_directory)
    env = EncodedEnv(BatchedRacingEnv(), agent)
    zero_controllers = np.zeros((1, agent.controller.size))
    timed_out, full_length = (
        run_rollout(agent, env, zero_controllers, np.array([0]), reward_timeout, True) for reward_timeout in (25, 0)
    )
    assert (timed_out.decision_counts[0], full_length.decision_counts[0]) == (26, 500)
    assert timed_out.returns[0] == pytest.approx(full_length.returns[0]) == full_length.trajectories[0].rewards.sum()


def test_agent_round_trip_preserves_weights_and_global_rng_state(smoke_run):
    data = (smoke_run.run_directory / "agent.safetensors").read_bytes()
    rng_state = torch.get_rng_state()
    original_tree, repacked_tree = (
        files.unpack_tree("agent", packed, "") for packed in (data, pack_agent(unpack_agent(data)))
    )
    np.testing.assert_equal(repacked_tree, original_tree)
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_pack_round_trips_noncontiguous_and_scalar_arrays():
    array = np.arange(24.0).reshape(4, 6)
    tree = files.unpack_tree("x", files.pack_tree("x", {"a": [array.T, array[::2, ::3]], "b": np.array(1.5)}), "test")
    assert np.array_equal(tree["a"][0], array.T) and np.array_equal(tree["a"][1], array[::2, ::3])
    assert tree["b"].shape == ()


def test_load_rejects_invalid_agent_files(smoke_run, tmp_path, monkeypatch):
    data = (smoke_run.run_directory / "agent.safetensors").read_bytes()
    oversized_tree = files.unpack_tree("agent", data, "")
    wrong_shape_tree = files.unpack_tree("agent", data, "")
    oversized_tree["architecture"] |= {
        "encoder_hidden": 4096,
        "conv_channels": [1024, 1024],
        "conv_strides": [1, 1],
    }
    wrong_shape_tree["interface"]["action_matrix"] = [[1.0]]
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT_VERSION", files.FORMAT_VERSION + 1)
        newer_format_data = files.pack_tree("agent", {})
    cases = [
        (data[:-100], "truncated"),
        (b"", "truncated"),
        (pickle.dumps(print), "not a mindseye"),
        (safetensors.numpy.save({"w": np.zeros(3)}), "not a mindseye"),
        ((smoke_run.run_directory / "vision.safetensors").read_bytes(), "vision checkpoint"),
        (files.pack_tree("agent", oversized_tree), "size mismatch"),
        (files.pack_tree("agent", wrong_shape_tree), "action_matrix"),
        (newer_format_data, "upgrade"),
    ]
    for content, expected_message in cases:
        (tmp_path / "agent").write_bytes(content)
        with pytest.raises(MindseyeError, match=expected_message):
            mindseye.load(tmp_path / "agent")


def test_agent_file_cannot_name_module_to_import(smoke_run, tmp_path):
    tree = files.unpack_tree("agent", (smoke_run.run_directory / "agent.safetensors").read_bytes(), "")
    tree["task"]["env"] = "this:Anything-v0"
    (tmp_path / "agent").write_bytes(files.pack_tree("agent", tree))
    with pytest.raises(MindseyeError, match="this:Anything-v0"):
        mindseye.load(tmp_path / "agent")


def test_failed_atomic_write_preserves_existing_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(OSError, match="full"), files.open_atomic_path(tmp_path / "a") as temporary_path:
        temporary_path.write_text("ne")
        raise OSError("disk full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]

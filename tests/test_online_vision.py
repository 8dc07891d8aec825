"""Training a GQN on the agent's episodes, with reported or estimated poses."""

import numpy as np
import pytest
import torch
import toy_envs  # noqa: F401
from conftest import ONLINE_VISION_FLAGS, TINY_FLAGS, get_cli_error, train_tiny_run

import mindseye
from mindseye.cli import main
from mindseye.envs.defaults import resolve_settings
from mindseye.envs.racing.env import BatchedRacingEnv
from mindseye.envs.registry import create_batched_env
from mindseye.models.encoder import build_encoder
from mindseye.models.pose_estimator import PoseEstimator
from mindseye.models.seeding import build_seeded_module
from mindseye.training.frame_replay import FrameReplayBuffer
from mindseye.training.online_vision_stage import collect_agent_frames, compute_relative_motion


def collect_replay_buffer(env_name, frame_count, round_index=1):
    agent = mindseye.load(f"{env_name}-gqn")
    settings = resolve_settings(env_name, "default", {"replay_frames": frame_count})
    env = create_batched_env(agent.env_config, agent.interface)
    return FrameReplayBuffer(
        collect_agent_frames(env, agent, agent.weights.numpy()[None], settings, round_index),
        env,
        agent.interface,
        settings,
    )


def test_replay_poses_move_forward_and_scenes_stay_within_episode():
    replay = collect_replay_buffer("racing", 1500)
    frame_indices = np.sort(replay.sample_scene_indices(np.random.default_rng(0), 2000, 2))
    right, forward, _ = compute_relative_motion(torch.from_numpy(replay.poses[frame_indices]))[:, 1].T
    assert right.abs().mean() < 0.1 * forward.mean() and forward.min() > -0.1
    assert forward.max() < 4 * 4.01 / 3  # Four decisions at top speed, in pose units.


def test_pose_estimator_learns_motion_from_frames():
    rng = np.random.default_rng(0)
    training_replay = collect_replay_buffer("racing", 3000)
    test_replay = collect_replay_buffer("racing", 500, 2)
    estimator = build_seeded_module(lambda: PoseEstimator(0), rng)
    optimizer = torch.optim.Adam(estimator.parameters(), 0.003)

    def compute_relative_error(replay, scene_count):
        frame_indices = replay.sample_scene_indices(rng, scene_count, 2)
        true_motion = compute_relative_motion(torch.from_numpy(replay.poses[frame_indices]))
        estimated_motion = estimator(torch.from_numpy(replay.frames[frame_indices]), torch.zeros(scene_count, 2, 1))
        return (estimated_motion - true_motion).abs().mean() / true_motion.abs().mean()

    for _ in range(200):
        optimizer.zero_grad()
        compute_relative_error(training_replay, 24).backward()
        optimizer.step()
    assert compute_relative_error(test_replay, 256) < 0.5


def test_align_recovers_rotation_and_shift_of_latents():
    rng = np.random.default_rng(0)
    encoder = build_seeded_module(lambda: build_encoder(resolve_settings("racing", "default", {}), 64), rng)
    frames = torch.from_numpy(BatchedRacingEnv().sample_views(rng, 200, 1, 64).frames[:, 0])
    encoder.fit_whitening([frames])
    rotation = torch.from_numpy(np.linalg.qr(rng.standard_normal((32, 32)))[0]).float()
    target_latents = encoder.encode(frames).detach() @ rotation + 0.5
    assert encoder.align([frames], target_latents) < 1e-3
    torch.testing.assert_close(encoder.encode(frames), target_latents, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "first_corrupted_round", "expect_same_agent"),
    [(["--pose-lessons=0"], 0, True), (["--pose-lessons=.5"], 1, True), (["--poses=reported"], 1, False)],
)
def test_online_vision_samples_no_views_and_reads_true_poses_only_if_configured(
    tmp_path, monkeypatch, arguments, first_corrupted_round, expect_same_agent
):
    monkeypatch.setattr(BatchedRacingEnv, "sample_views", lambda *_: pytest.fail("sample_views was called"))
    arguments = *ONLINE_VISION_FLAGS, "--vision-steps=8", "--generations=3", *arguments
    true_pose_results = train_tiny_run(tmp_path / "true_poses", *arguments)
    original_init = FrameReplayBuffer.__init__
    rounds = []

    def init_with_corrupted_poses(replay, *init_arguments):
        original_init(replay, *init_arguments)
        replay.poses += (len(rounds) >= first_corrupted_round) * np.random.default_rng(0).random(replay.poses.shape)
        rounds.append(1)

    monkeypatch.setattr(FrameReplayBuffer, "__init__", init_with_corrupted_poses)
    corrupted_pose_results = train_tiny_run(tmp_path / "corrupted_poses", *arguments)
    assert (corrupted_pose_results.agent_bytes == true_pose_results.agent_bytes) == expect_same_agent
    assert len(rounds) == 2
    agent = mindseye.load(tmp_path / "true_poses")
    vision = mindseye.load_vision(tmp_path / "true_poses")
    torch.testing.assert_close(agent.encoder.state_dict(), vision.encoder.state_dict())


def test_env_without_poses_requires_unsupervised_pose_estimator(tmp_path):
    arguments = ["train", "BrightHalf-v0", "--out", str(tmp_path), "--workers=1", "--vision=gqn"]
    arguments += [*TINY_FLAGS, *ONLINE_VISION_FLAGS]
    assert "--pose-lessons 0" in get_cli_error(*arguments)
    main([*arguments, "--pose-lessons=0", "--vision-steps=8"])
    assert "place_error" not in (tmp_path / "metrics.jsonl").read_text()
    assert mindseye.load(tmp_path).weights.isfinite().all()

"""Tiny runs: every agent variant trains, and only the settings determine the result."""

import json
import subprocess
import time
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from conftest import (
    CLI_COMMAND,
    DREAM_FLAGS,
    ONLINE_VISION_FLAGS,
    TINY_FLAGS,
    TINY_SETTINGS,
    read_run_results,
    train_tiny_run,
)

import mindseye
from mindseye.cli import main
from mindseye.config.seeds import FIRST_TEST_SEED, FIRST_VALIDATION_SEED
from mindseye.rollout import runner, shard_cache
from mindseye.rollout.runner import RolloutRunner
from mindseye.storage.run_directory import RunDirectory
from mindseye.training import run


@pytest.fixture(scope="module")
def uninterrupted_results(tmp_path_factory):
    return train_tiny_run(tmp_path_factory.mktemp("uninterrupted"))


def test_two_workers_match_one_worker(tmp_path, uninterrupted_results):
    assert train_tiny_run(tmp_path, workers=2) == uninterrupted_results


def test_different_seed_gives_different_weights(tmp_path, uninterrupted_results):
    assert train_tiny_run(tmp_path, "--seed=1").agent_bytes != uninterrupted_results.agent_bytes


@pytest.mark.parametrize(
    ("arguments", "checkpoint_count"),
    [
        ((), 2 + 4),
        pytest.param((*DREAM_FLAGS, *ONLINE_VISION_FLAGS, "--vision-steps=104"), 4 + 4, marks=pytest.mark.slow),
    ],
    ids=["default", "dream and online vision"],
)
def test_run_interrupted_at_every_checkpoint_matches_uninterrupted_run(
    tmp_path, monkeypatch, arguments, checkpoint_count
):
    uninterrupted_results = train_tiny_run(tmp_path / "uninterrupted", *arguments)
    save_checkpoint = RunDirectory.save_checkpoint

    def save_and_interrupt(*arguments):
        save_checkpoint(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(shard_cache, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(RunDirectory, "save_checkpoint", save_and_interrupt)
    for _ in range(checkpoint_count):
        with pytest.raises(SystemExit, match="130"):
            train_tiny_run(tmp_path / "interrupted", *arguments)
    assert train_tiny_run(tmp_path / "interrupted", *arguments) == uninterrupted_results


def test_run_interrupted_within_generations_repeats_no_shard(tmp_path, uninterrupted_results, monkeypatch):
    run_shard = runner.run_shard
    finished_shards = []
    remaining_count = 0

    def run_shard_or_interrupt(agent, shard):
        nonlocal remaining_count
        if not remaining_count:
            raise KeyboardInterrupt
        finished_shards.append((shard.controllers.tobytes(), shard.seeds.tobytes()))
        # After a validation, the attempt stops in the middle of the next generation, which has two shards.
        remaining_count = 1 if shard.seeds[0] == FIRST_VALIDATION_SEED else remaining_count - 1
        return run_shard(agent, shard)

    monkeypatch.setattr(shard_cache, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(runner, "run_shard", run_shard_or_interrupt)
    while not (tmp_path / "score.json").exists():
        remaining_count = 1
        with suppress(SystemExit):
            train_tiny_run(tmp_path, "--shard-episodes=4")
        assert len(set(finished_shards)) == len(finished_shards)
    assert len(finished_shards) > 12
    assert read_run_results(tmp_path) == uninterrupted_results
    assert not (tmp_path / "shards").exists()


@pytest.mark.parametrize(
    ("step_seconds", "expected_save_steps"), [(3, [6, 12]), (8, [2, 4, 6, 8, 10, 12]), (11, [*range(1, 13)])]
)
def test_checkpoint_timer_limits_unsaved_work_to_20_seconds(monkeypatch, step_seconds, expected_save_steps):
    current_time = 0
    save_steps = []
    monkeypatch.setattr(shard_cache, "time", SimpleNamespace(monotonic=lambda: current_time))
    timer = shard_cache.CheckpointTimer()
    for step in range(1, 13):
        current_time = step * step_seconds
        if timer.record_step():
            timer.record_checkpoint()
            save_steps.append(step)
    assert save_steps == expected_save_steps


def test_moved_run_resumes_with_stored_settings(tmp_path, uninterrupted_results):
    train_tiny_run(tmp_path / "short", "--generations=2")
    moved_directory = (tmp_path / "short").rename(tmp_path / "moved")
    main(["train", "racing", "--out", str(moved_directory), "--workers=1", "--generations=4"])
    assert read_run_results(moved_directory) == uninterrupted_results


def test_only_final_test_uses_test_seeds(tmp_path, monkeypatch):
    submissions = []
    submit = RolloutRunner.submit

    def record_and_submit(runner, agent, candidates, seeds, *arguments):
        submissions.append((len(candidates), seeds))
        return submit(runner, agent, candidates, seeds, *arguments)

    monkeypatch.setattr(RolloutRunner, "submit", record_and_submit)
    train_tiny_run(tmp_path)
    assert submissions[-1][1].min() == FIRST_TEST_SEED
    assert all(seeds.max() < FIRST_TEST_SEED for _, seeds in submissions[:-1])
    assert all(seeds.max() < FIRST_VALIDATION_SEED for candidates, seeds in submissions if candidates > 1)


@pytest.mark.parametrize(
    ("arguments", "weight_count"),
    [
        (["--vision=vae", "--controller-input=z+prediction", "--temperature=.5"], 2 * (32 + 32 + 2 + 1)),
        (
            ["--controller-input=z+prediction", "--draw-steps=2", "--no-controller-reads-action"],
            2 * (32 + 32 + 1),
        ),
        (
            [
                "--vision=vae",
                "--sample-latents",
                "--car-actions=three",
                "--memory-action=current",
                "--memory-layers=1",
                "--memory-round=2",
                "--pool-distribution=cauchy",
                "--start-at-zero",
            ],
            3 * (32 + 24 + 3 + 1),
        ),
        (
            ["--decoder=thesis", "--pool-channels=8", "--draw-steps=2", "--bfloat16", "--vision-steps=4"],
            2 * (32 + 24 + 2 + 1),
        ),
        (["--controller-input=z", "--memory-size=0", "--controller-hidden=4"], 4 * (32 + 2 + 1) + 2 * 5),
    ],
)
def test_agent_variants_train_and_act(tmp_path, arguments, weight_count):
    train_tiny_run(tmp_path, *arguments)
    agent = mindseye.load(tmp_path)
    assert len(agent.weights) == weight_count
    assert np.isfinite(agent.act(np.zeros((96, 96, 3), np.uint8))).all()


def test_maze_run_stores_layouts_and_prints_baselines(tmp_path, capsys):
    layout_path = tmp_path / "maze.txt"
    run_directory = tmp_path / "run"
    layout_path.write_text("+-+-+\n|   |\n+-+-+\n")
    arguments = ["train", "maze", "--out", str(run_directory), "--workers=1"]
    main([*arguments, *TINY_FLAGS, "--layouts", str(layout_path)])
    assert "planner: " in capsys.readouterr().out
    layout_path.write_text("+-+\n| |\n+-+\n")
    with pytest.raises(SystemExit, match="layouts="):
        main([*arguments, "--layouts", str(layout_path)])
    main([*arguments, "--generations=5"])
    assert json.loads((run_directory / "score.json").read_text())["baselines"]["planner"]["cells_visited"] == 2
    capsys.readouterr()
    main(["evaluate", str(run_directory), "--generated", "--episodes=2", "--workers=1", "--json"])
    assert json.loads(capsys.readouterr().out)["baselines"]["planner"]["cells_visited"] >= 50
    with pytest.raises(SystemExit, match="the agent needs"):
        main(["evaluate", str(run_directory), "--env=racing"])


def test_nan_loss_stops_run_and_preserves_last_checkpoint(tmp_path, monkeypatch):
    run_iteration = run.VisionStage.run_iteration

    def inject_nan_and_run_iteration(stage):
        if stage.completed_steps:
            stage.model.encoder.dense.bias.data.fill_(np.nan)
        return run_iteration(stage)

    monkeypatch.setattr(shard_cache, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(run.VisionStage, "run_iteration", inject_nan_and_run_iteration)
    with pytest.raises(SystemExit, match="not finite at step 50"):
        train_tiny_run(tmp_path)
    weights = RunDirectory(tmp_path).load_checkpoint("vision")["state"]["weights"]
    assert all(np.isfinite(array).all() for array in weights.values())


def start_search_process(run_directory):
    """Start a long run in a subprocess. Return that process and its two workers once the search has begun."""
    arguments = ["train", "racing", "--out", str(run_directory), "--workers=2", *TINY_FLAGS, "--generations=100000"]
    parent = subprocess.Popen([*CLI_COMMAND, *arguments], stderr=subprocess.PIPE, text=True)
    while parent.poll() is None:
        time.sleep(0.1)
        # A slow vision stage also saves before its last step, so the file alone does not show that it has finished.
        checkpoint = RunDirectory(run_directory).load_checkpoint("vision")
        if checkpoint and checkpoint["done"] == TINY_SETTINGS["vision_steps"]:
            workers = [child for child in psutil.Process(parent.pid).children() if "spawn_main" in str(child.cmdline())]
            if len(workers) == 2:
                return parent, workers
    raise AssertionError(parent.stderr.read())


def test_killed_worker_stops_run_with_error(tmp_path):
    parent, workers = start_search_process(tmp_path)
    try:
        workers[0].kill()
        assert "a worker process died" in parent.communicate(timeout=60)[1]
    finally:
        parent.kill()


def test_killed_run_leaves_no_worker_or_lock(tmp_path):
    parent, _ = start_search_process(tmp_path)
    parent.kill()
    parent.communicate(timeout=60)  # The pipe closes only after the workers, which share it, have exited.
    run_directory = RunDirectory(tmp_path)
    with run_directory.acquire_lock(*run_directory.load_config()):
        assert run_directory.load_checkpoint("vision")["done"] == 60

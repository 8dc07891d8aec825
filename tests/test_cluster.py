"""A real Dask scheduler and two workers, on loopback."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from conftest import TINY_FLAGS, get_cli_error, train_tiny_run
from distributed import Client

import mindseye
from mindseye.cli import main
from mindseye.training import search_stage


def start_dask_process(*arguments):
    return subprocess.Popen([sys.executable, "-m", "dask", *map(str, arguments)], stderr=subprocess.DEVNULL)


@pytest.fixture
def cluster(tmp_path):
    loopback_flags = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    scheduler_file = tmp_path / "s.json"
    processes = [start_dask_process("scheduler", *loopback_flags, "--port", 0, "--scheduler-file", scheduler_file)]
    worker_flags = "--scheduler-file", scheduler_file, "--no-nanny", "--nthreads", 1, "--local-directory", tmp_path
    processes += [start_dask_process("worker", *loopback_flags, *worker_flags) for _ in range(2)]
    try:
        with Client(scheduler_file=str(scheduler_file), set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
            yield client, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.slow
def test_cluster_matches_local_result_even_if_worker_is_killed(cluster, tmp_path, monkeypatch):
    client, workers = cluster
    shard_flag = "--shard-episodes=2"
    expected = train_tiny_run(tmp_path / "local", shard_flag)
    cluster_flags = ["--cluster", client.scheduler.address]
    assert train_tiny_run(tmp_path / "cluster", shard_flag, *cluster_flags) == expected
    task_counts = client.run_on_scheduler(
        lambda dask_scheduler: {
            name: prefix.state_counts["memory"] for name, prefix in dask_scheduler.task_prefixes.items()
        }
    )
    assert 0 < task_counts["bytes"] <= task_counts["run_shard"] / 3  # The weights are not sent with each shard.
    main(["watch", str(tmp_path / "cluster"), "--out", str(tmp_path / "a.mp4"), *cluster_flags])
    assert (tmp_path / "a.mp4").read_bytes() == (tmp_path / "local/episode.mp4").read_bytes()

    gather_results = search_stage.gather_results
    pending_counts_at_kill = []

    def kill_then_gather(futures):
        if not pending_counts_at_kill and len(futures) > 2 and not all(future.done() for future in futures):
            while not any(client.processing().values()) and not all(future.done() for future in futures):
                time.sleep(0.001)
            workers[0].kill()
            pending_counts_at_kill.append(sum(not future.done() for future in futures))
        return gather_results(futures)

    monkeypatch.setattr(search_stage, "gather_results", kill_then_gather)
    assert train_tiny_run(tmp_path / "killed_worker", shard_flag, *cluster_flags) == expected
    assert pending_counts_at_kill[0] > 0


@pytest.mark.slow
def test_killed_scheduler_raises_connection_error(cluster, tmp_path, monkeypatch):
    client, _ = cluster
    scheduler_pid = client.run_on_scheduler(os.getpid)
    gather_results = search_stage.gather_results

    def kill_then_gather(futures):
        with suppress(ProcessLookupError):
            os.kill(scheduler_pid, signal.SIGKILL)
        return gather_results(futures)

    monkeypatch.setattr(search_stage, "gather_results", kill_then_gather)
    arguments = "train", "racing", "--out", tmp_path / "run", "--cluster", client.scheduler.address, *TINY_FLAGS
    assert "lost the connection" in get_cli_error(*arguments)


def test_tls_without_certificates_raises_connection_error():
    assert "cannot connect" in get_cli_error("evaluate", "racing-gqn", "--cluster", "tls://127.0.0.1:1")


def test_missing_extra_error_includes_install_command(smoke_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    message = get_cli_error("evaluate", smoke_run.run_directory, "--cluster", "tcp://127.0.0.1:1")
    assert "-m pip install 'distributed>=" in message


@pytest.mark.slow
def test_ppo_on_cluster_matches_local_result(cluster, tmp_path):
    client, _ = cluster
    settings = {"vision_steps": 2, "generations": 3, "ppo_episodes": 8, "validation_episodes": 2, "test_episodes": 2}
    expected = mindseye.train("maze", tmp_path / "local", workers=1, **settings)
    actual = mindseye.train("maze", tmp_path / "cluster", cluster=client.scheduler.address, **settings)
    assert actual.weights.equal(expected.weights)

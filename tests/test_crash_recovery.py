"""Recovery from signals at random times, a full disk and concurrent first starts."""

import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from conftest import TINY_FLAGS, get_cli_error, read_directory_files, read_run_results, train_tiny_run

# Saves a checkpoint after every iteration, so that many signals arrive during or near a write. A shell's background
# job inherits an ignored SIGINT, so the handler is set too.
FREQUENT_CHECKPOINT_SCRIPT = """
import signal, mindseye.cli, mindseye.rollout.shard_cache
signal.signal(signal.SIGINT, signal.default_int_handler)
mindseye.rollout.shard_cache.CHECKPOINT_SECONDS = 0
mindseye.cli.main()
"""
SIGNALS = signal.SIGKILL, signal.SIGINT, signal.SIGTERM


def count_metric_rows(run_directory):
    path = run_directory / "metrics.jsonl"
    return len(path.read_bytes().splitlines()) if path.exists() else 0


@pytest.mark.slow
def test_run_killed_at_random_times_matches_uninterrupted_run(tmp_path):
    kill_count = 30
    vision_row_count = 30
    duration_flags = (
        f"--vision-steps={50 * vision_row_count}",
        f"--generations={vision_row_count + 10}",
        f"--memory-generations={2 * vision_row_count // 3}",
    )
    expected = train_tiny_run(tmp_path / "uninterrupted", *duration_flags)
    run_directory = tmp_path / "killed"
    rng = np.random.default_rng(kill_count)
    killed_during_search = set()
    for kill_index, target_row_count in enumerate(np.linspace(0, len(expected.metrics) - 6, kill_count)):
        worker_count = 1 if kill_index == 0 or kill_index % 4 == 1 else 2
        arguments = ["train", "racing", "--out", run_directory, f"--workers={worker_count}"]
        arguments += [*TINY_FLAGS, *duration_flags]
        process = psutil.Popen(
            [sys.executable, "-c", FREQUENT_CHECKPOINT_SCRIPT, *arguments],
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        while process.poll() is None and not (
            run_directory.exists() and count_metric_rows(run_directory) >= target_row_count
        ):
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.1))
        assert process.poll() is None, process.stderr.read()
        saved_row_count = count_metric_rows(run_directory)
        children = process.children(recursive=True)
        # A terminal sends Ctrl-C to the whole group; a scheduler may signal the parent alone.
        (os.killpg if SIGNALS[kill_index % 3] == signal.SIGINT else os.kill)(process.pid, SIGNALS[kill_index % 3])
        process.communicate(timeout=60)
        assert process.returncode and count_metric_rows(run_directory) >= saved_row_count
        assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, 2)[1])
        killed_during_search.add(saved_row_count > vision_row_count)
    assert killed_during_search == {False, True}
    assert train_tiny_run(run_directory, *duration_flags) == expected


def test_full_disk_preserves_last_checkpoint(tmp_path, monkeypatch):
    train_tiny_run(tmp_path / "run", "--generations=2")
    files_before = read_directory_files(tmp_path / "run")
    write_bytes = Path.write_bytes

    def write_bytes_or_raise_enospc(path, data):
        if "search" in path.name:
            write_bytes(path, data[:100])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write_bytes(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_bytes_or_raise_enospc)
        message = get_cli_error("train", "racing", "--out", tmp_path / "run", "--workers=1", *TINY_FLAGS)
        assert "No space left" in message
    assert read_directory_files(tmp_path / "run")["search.safetensors"] == files_before["search.safetensors"]
    assert train_tiny_run(tmp_path / "run") == train_tiny_run(tmp_path / "uninterrupted")


@pytest.mark.slow
@pytest.mark.parametrize("writable", [True, False], ids=["empty cache", "read-only"])
def test_concurrent_first_starts_give_equal_results(tmp_path, writable):
    # File permissions do not apply to root, so this removes Numba's cache locators instead.
    disable_cache_code = "" if writable else "import numba.core.caching as c; c.CacheImpl._locator_classes = []; "
    script = f"{disable_cache_code}import mindseye.cli; mindseye.cli.main()"
    command = [sys.executable, "-c", script, "train", "racing", *TINY_FLAGS]
    environment_variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    processes = [
        subprocess.Popen([*command, "--workers=1", "--out", tmp_path / name], env=environment_variables)
        for name in "ab"
    ]
    assert [process.wait() for process in processes] == [0, 0]
    assert read_run_results(tmp_path / "a") == read_run_results(tmp_path / "b")
    assert (tmp_path / "cache").exists() == writable

"""A failure gives exit status 1 and its real cause, and limits are enforced before they are reached."""

import json
import resource
import signal
import subprocess
import sys
from pathlib import Path

import cma
import numpy as np
import pytest
from conftest import MINIMAL_SETTINGS, get_cli_error, get_train_arguments, read_directory_files

import mindseye
from mindseye import MindseyeError
from mindseye.cli import main
from mindseye.config.settings import Settings
from mindseye.errors import format_install_command
from mindseye.optimizers.evolution_strategy import EvolutionStrategy
from mindseye.rollout import resources
from mindseye.rollout.video import open_video_writer
from mindseye.training.tensorboard_log import open_tensorboard_log

TESTS_DIRECTORY = Path(__file__).parent


@pytest.fixture
def limit_file_size():
    """Writes past the limit fail, as on a full disk."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda byte_count: resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, original_limits[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


def test_failed_video_write_preserves_existing_file(tmp_path, limit_file_size):
    (tmp_path / "video.mp4").write_text("good")
    limit_file_size(2**20)
    with (
        pytest.raises(MindseyeError, match="ffmpeg could not write"),
        open_video_writer(tmp_path / "video.mp4", 30) as add_frame,
    ):
        for frame in np.random.default_rng(0).integers(256, size=(60, 320, 320, 3), dtype=np.uint8):
            add_frame(frame)
    assert read_directory_files(tmp_path) == {"video.mp4": b"good"}


def test_failed_tensorboard_write_raises_in_caller(tmp_path, limit_file_size):
    with pytest.raises(OSError, match="too large"), open_tensorboard_log(tmp_path, "search", 0) as log_metrics:
        limit_file_size(2**20)
        log_metrics(1, {"x" * 2**20: 0.0})


@pytest.mark.parametrize("first_seed", [0, 900_000_000, 1_000_000_000], ids=["training", "validation", "test"])
def test_nan_reward_error_includes_seed(tmp_path, first_seed):
    with pytest.raises(MindseyeError, match=r"the reward nan at step 1 of the episode with seed \d+"):
        mindseye.train("BrightHalf-v0", tmp_path, env_arguments={"nan_seed": first_seed}, workers=1, **MINIMAL_SETTINGS)


def test_missing_pygame_is_reported(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygame", None)
    assert "pygame is not installed" in get_cli_error("train", "CartPole-v1", "--out", tmp_path)


def test_install_command_uses_current_interpreter_and_extra_requirements():
    assert format_install_command("vizdoom") == f"{sys.executable} -m pip install 'vizdoom>=1.3'"


def test_env_defined_in_main_module_reaches_workers(tmp_path):
    script = f"""
import gymnasium, mindseye, toy_envs
class NotebookEnv(toy_envs.BrightHalfEnv):
    pass
gymnasium.register("Notebook-v0", NotebookEnv)
agent = mindseye.train("Notebook-v0", {str(tmp_path)!r}, workers=2, **{MINIMAL_SETTINGS})
print(mindseye.evaluate(agent, env=lambda: NotebookEnv(), episodes=2, workers=2)["returns"])
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=TESTS_DIRECTORY)
    assert json.loads(output) == json.loads((tmp_path / "score.json").read_text())["returns"]


def test_single_sigint_stops_run_with_blocked_env(tmp_path):
    script = f"""
import signal, time, toy_envs
from mindseye.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
step = toy_envs.BrightHalfEnv.step
def step_or_block(env, action):
    return step(env, action) if env.np_random_seed < 9e8 else (print(flush=True), time.sleep(600))
toy_envs.BrightHalfEnv.step = step_or_block
main({get_train_arguments(tmp_path / "run", MINIMAL_SETTINGS)})
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=TESTS_DIRECTORY, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()


def test_report_without_env_has_scores_and_preserves_unrelated_files(tmp_path, monkeypatch, capsys):
    run_directory = tmp_path / "run"
    files_directory = tmp_path / "run/report-files"
    main(get_train_arguments(run_directory, MINIMAL_SETTINGS))
    monkeypatch.setitem(sys.modules, "umap", None)
    main(["report", str(run_directory), "--workers=1", "--env=toy_envs:BrightHalf-v0"])
    assert list(files_directory.glob("*.mp4"))
    (files_directory / "notes.txt").write_text("existing content")
    monkeypatch.delitem(sys.modules["gymnasium"].registry, "BrightHalf-v0")
    main(["report", str(run_directory), "--workers=1"])
    assert "only scores for BrightHalf-v0" in capsys.readouterr().err
    assert (files_directory / "notes.txt").exists()
    assert (files_directory / "runs.csv").exists()
    assert not list(files_directory.glob("*.mp4"))
    (run_directory / "report.html").write_text("existing content")
    assert "is not a mindseye report" in get_cli_error("report", run_directory)
    assert (run_directory / "report.html").read_text() == "existing content"


def test_search_preserves_pycma_verbosity(monkeypatch):
    monkeypatch.setattr(cma.utilities.utils, "global_verbosity", 2)
    strategy = EvolutionStrategy(3, Settings(population=4), 0)
    strategy.tell(strategy.ask(), np.arange(4.0))
    assert cma.utilities.utils.global_verbosity == 2


@pytest.mark.parametrize(
    ("membership", "limit_file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_default_worker_count_fits_cgroup_memory_limit(tmp_path, monkeypatch, membership, limit_file):
    monkeypatch.setattr(resources.joblib, "cpu_count", lambda: 64)
    contents = {
        "proc/self/cgroup": membership,
        f"sys/fs/cgroup/{limit_file}": str(2**31),
        "sys/fs/cgroup/memory.max": "max",
    }
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert resources.get_default_worker_count(tmp_path) == 3

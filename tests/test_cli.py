import json
import shutil
import subprocess
import sys
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
from conftest import get_cli_error, read_directory_files, run_cli

from mindseye.cli import main
from mindseye.config.settings import SETTING_NAMES
from mindseye.envs.defaults import resolve_settings
from mindseye.storage.run_directory import RunDirectory, read_settings_file


def run_evaluate_command(capsys, *arguments):
    main(["evaluate", *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def test_train_prints_score_and_records_video(smoke_run):
    score = json.loads((smoke_run.run_directory / "score.json").read_text())
    assert f"{score['mean']:.1f}" in smoke_run.stdout and "laps finished" in smoke_run.stdout
    assert "search" in smoke_run.stderr and "Warning" not in smoke_run.stderr
    with imageio.get_reader(smoke_run.run_directory / "episode.mp4") as video:
        assert np.abs(video.get_data(30).astype(int) - video.get_data(40)).mean() > 1


def test_evaluate_reproduces_final_test_score(smoke_run, capsys):
    expected = json.loads((smoke_run.run_directory / "score.json").read_text())
    score = run_evaluate_command(capsys, smoke_run.run_directory, "--episodes", expected["episodes"], "--workers", 1)
    assert score == expected and score["test_seeds"]
    assert score["mean"] == pytest.approx(np.mean(score["returns"]))
    assert score["ci95"] == pytest.approx(1.96 * np.std(score["returns"], ddof=1) / np.sqrt(score["episodes"]))


def test_evaluate_uses_consecutive_seeds_and_labels_non_test_seeds(smoke_run, capsys):
    agent_path = smoke_run.run_directory / "agent.safetensors"
    two_episode_score = run_evaluate_command(capsys, agent_path, "--episodes", 2, "--seed", 7, "--workers", 1)
    one_episode_score = run_evaluate_command(capsys, agent_path, "--episodes", 1, "--seed", 8, "--workers", 1)
    assert one_episode_score["returns"] == two_episode_score["returns"][1:]
    main(["evaluate", str(agent_path), "--episodes", "1", "--seed", "8", "--workers", "1"])
    assert "not test seeds" in capsys.readouterr().out and not two_episode_score["test_seeds"]


def test_watch_requires_overwrite_flag_for_existing_file(smoke_run, tmp_path):
    video_path = tmp_path / "my lap.mp4"
    video_path.write_text("existing content")
    assert "exists" in get_cli_error("watch", smoke_run.run_directory, "--out", video_path)
    assert video_path.read_text() == "existing content"
    main(["watch", str(smoke_run.run_directory), "--out", str(video_path), "--overwrite"])
    assert read_directory_files(tmp_path) == {video_path.name: (smoke_run.run_directory / "episode.mp4").read_bytes()}


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["racign"], "racign"),
        (["racing", "--preset", "quick"], "default, smoke"),
        (["racing", "--vision", "cnn"], "gqn"),
        (["racing", "--populaton", "8"], "did you mean --population"),
        (["racing", "--population", "1"], "population"),
        (["racing", "--population", "many"], "population"),
        (["racing", "--population", "8.5"], "population"),
        (["racing", "--sigma", "nan"], "sigma"),
        (["racing", "--latents", "1000000000"], "1024"),
        (["racing", "--seed", "-1"], "seed"),
        (["racing", "--workers", "0"], "--workers"),
        (["racing", "--memory-size", "0"], "memory_size"),
        (["racing", "--conv-kernels", "3"], "expected equal lengths"),
        (["racing", "--conv-kernels", "65", "3"], "output size 0"),
        (["racing", "--encoder-size=16", "--conv-strides", "6", "2"], "multiples of 4"),
        (["racing", "--conv-strides", "1", "1", "--conv-channels", "1024", "8", "--vision-batch=480"], "activations"),
        (["racing", "--config", "absent.toml"], "absent.toml"),
        (["racing", "--generated"], "for the maze"),
        (["maze", "--layouts", "absent.txt"], "absent.txt"),
        (["maze", "--layouts", Path(__file__).parents[1] / "LICENSE"], "line 1, column 1"),
        (["racing", "--population=4096", "--trials=1024"], "times trials"),
        (["racing", "--conv-strides", "1", "1", "--encoder-hidden=4096"], "weights; the limit"),
        (["racing", "--controller-hidden=256", "--generations=100000"], "times generations"),
        (["racing", "--sample-latents"], "VAE only"),
        (["racing", "--memory-action=current", "--controller-input=z+prediction"], "previous"),
        (["racing", "--vision-from", "absent"], "no finished vision model"),
    ],
)
def test_invalid_arguments_give_one_line_error_and_write_nothing(tmp_path, arguments, expected_message):
    assert expected_message in get_cli_error("train", *arguments, "--out", tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_cli_error_exits_with_status_1(tmp_path):
    result = run_cli("train", "nowhere", "--out", tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (b"generatons = 3", "did you mean generations"),
        (b"generations = ", "not valid TOML"),
        (b"[search]\nsigma = 1", "unknown setting 'search'"),
        (b"generations = true", "generations"),
        ("sigma = 1".encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_settings_file_is_rejected(tmp_path, text, expected_message):
    (tmp_path / "config.toml").write_bytes(text)
    message = get_cli_error("train", "racing", "--config", tmp_path / "config.toml", "--out", tmp_path / "run")
    assert expected_message in message


def test_settings_file_accepts_bom_and_crlf(tmp_path):
    (tmp_path / "config.toml").write_bytes(b'\xef\xbb\xbfvision = "vae"\r\n\r\nsigma = 0.5\r\n')
    assert read_settings_file(tmp_path / "config.toml") == {"vision": "vae", "sigma": 0.5}


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "settings.toml"])
def test_train_rejects_directory_with_unrelated_files(tmp_path, name):
    (tmp_path / name).write_text("{}")
    assert "is not a mindseye run" in get_cli_error("train", "racing", "--out", tmp_path)
    assert "is a file" in get_cli_error("train", "racing", "--out", tmp_path / name)
    assert read_directory_files(tmp_path) == {name: b"{}"}


def test_resume_rejects_changed_settings_by_name(smoke_run):
    files_before = read_directory_files(smoke_run.run_directory)
    message = get_cli_error(
        "train",
        "racing",
        "--out",
        smoke_run.run_directory,
        "--preset=smoke",
        "--seed=5",
        "--vision=vae",
        "--generations=1",
    )
    assert all(name in message for name in ("seed", "vision", "generations"))
    assert "another preset" in get_cli_error("train", "racing", "--out", smoke_run.run_directory, "--preset", "default")
    assert "another preset" in get_cli_error("train", "racing", "--out", smoke_run.run_directory, "--seed", 0)
    assert read_directory_files(smoke_run.run_directory) == files_before


def test_train_rejects_locked_run_directory(smoke_run, tmp_path):
    run_directory = RunDirectory(shutil.copytree(smoke_run.run_directory, tmp_path / "run"))
    with run_directory.acquire_lock(*run_directory.load_config()):
        assert "another process" in get_cli_error("train", "racing", "--out", run_directory.path)


def test_evaluate_and_watch_reject_invalid_arguments(smoke_run, tmp_path):
    assert "no run directory" in get_cli_error("evaluate", tmp_path / "absent")
    assert "is not a mindseye run" in get_cli_error("evaluate", tmp_path)
    assert "Nowhere-v0" in get_cli_error("evaluate", smoke_run.run_directory, "--env", "Nowhere-v0")
    assert "(96, 96, 3)" in get_cli_error("evaluate", smoke_run.run_directory, "--env", "CartPole-v1")
    assert "--episodes" in get_cli_error("evaluate", smoke_run.run_directory, "--episodes", 0)
    assert ".mp4" in get_cli_error("watch", smoke_run.run_directory, "--out", tmp_path / "lap.txt")


def test_cli_imports_neither_torch_nor_numba():
    script = "import sys, mindseye.cli.commands, mindseye.cli.parser; print({'torch', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_run_stores_every_setting(smoke_run):
    assert set(read_settings_file(smoke_run.run_directory / "settings.toml")) == set(SETTING_NAMES)


def test_setting_choices_are_case_insensitive():
    assert resolve_settings("racing", "thesis", {"vision": "VAE"}) == resolve_settings(
        "racing", "thesis", {"vision": "vae"}
    )

"""Studies and their reports."""

import csv
import json
import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import TINY_SETTINGS, get_cli_error, read_directory_files
from mock_device import InlineExecutor
from playwright.sync_api import sync_playwright

from mindseye import load_vision
from mindseye.cli import main
from mindseye.config.settings import SETTING_NAMES
from mindseye.envs.racing.env import BatchedRacingEnv
from mindseye.envs.selection import EnvSelection
from mindseye.report.claims import compute_verdict
from mindseye.report.inputs import find_report_inputs
from mindseye.report.measures import compute_latent_step, compute_view_error
from mindseye.rollout.results import Trajectory
from mindseye.study import estimate
from mindseye.study.definition import MEASURES, THESIS_STUDY, read_study
from mindseye.study.runner import get_vision_key, plan_study, select_task_plans
from mindseye.training.plan import plan_run
from mindseye.training.vision_stage import VisionStage

INJECTION_NAME = "=<img src=x onerror=alert(1)> $a_{ & 50%"
STUDY_TOML = f"""
title = "<b>Tiny</b>"
seeds = [0, 1]
[settings]
{"".join(f"{name} = {value}{os.linesep}" for name, value in TINY_SETTINGS.items())}
[[rows]]
name = "{INJECTION_NAME}"
published = "911 ± 63"
[[rows]]
name = "no memory"
seeds = [0]
settings = {{ memory_size = 0, controller_input = "z", car_actions = "three" }}
[[rows]]
name = "VAE"
seeds = [0]
settings = {{ vision = "vae", sample_latents = true }}
[[claims]]
text = "{INJECTION_NAME}!"
higher = "VAE"
lower = "no memory"
measure = "Steering jitter"
"""


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    (directory / "tiny.toml").write_text(STUDY_TOML, encoding="utf-8-sig")
    with pytest.MonkeyPatch.context() as patch:
        # UMAP is slow to compile, and the smoke-size study covers it. Workers inherit the module search path.
        (directory / "umap.py").write_text("raise ImportError")
        patch.syspath_prepend(directory)
        main(["reproduce", f"--study={directory / 'tiny.toml'}", f"--out={directory / 'out'}", "--workers=2"])
    return directory / "out"


def test_shared_vision_model_matches_standalone_training(study_directory, tmp_path):
    run_directory = study_directory / "no-memory/seed-0"
    assert (run_directory / "vision.safetensors").read_bytes() == next(
        study_directory.glob("img*/seed-0/vision.*")
    ).read_bytes()
    main(["train", "racing", "--config", str(run_directory / "settings.toml"), "--out", str(tmp_path), "--workers=1"])
    assert (tmp_path / "agent.safetensors").read_bytes() == (run_directory / "agent.safetensors").read_bytes()


def test_vision_key_covers_every_setting_that_vision_stage_reads(tmp_path):
    accessed_names = set()

    class RecordingSettings:
        def __getattr__(self, name):
            accessed_names.add(name)
            return getattr(plan.settings, name)

    for overrides in ({}, {"vision": "vae"}, {"decoder": "thesis", "pool_channels": 4}):
        plan = plan_run(EnvSelection("racing"), tmp_path, overrides | {"vision_steps": 1, "vision_batch": 2})
        VisionStage(RecordingSettings(), BatchedRacingEnv(), InlineExecutor()).run_iteration()
    assert len(accessed_names) > 20 and accessed_names <= set(SETTING_NAMES)
    for name in accessed_names:
        changed_settings = replace(plan.settings)
        object.__setattr__(changed_settings, name, "another")
        assert get_vision_key(plan._replace(settings=changed_settings)) != get_vision_key(plan), name


def test_slurm_tasks_resume_only_unfinished_runs(study_directory, tmp_path, monkeypatch, capsys):
    output_directory = shutil.copytree(study_directory, tmp_path / "out")
    shutil.rmtree(output_directory / "no-memory")
    files_before = read_directory_files(output_directory / "vae/seed-0")
    for name, value in {"MIN": 1, "MAX": 2, "COUNT": 2}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    for task_index in "12":
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", task_index)
        main(["reproduce", "--study", str(study_directory.parent / "tiny.toml"), "--out", str(output_directory)])
    output = capsys.readouterr().err
    assert "1 of 4 runs and 0 vision models" in output and "0 of 4 runs" in output and "about 0:0" in output
    assert read_directory_files(output_directory / "vae/seed-0") == files_before
    assert (output_directory / "no-memory/seed-0/score.json").read_bytes() == (
        study_directory / "no-memory/seed-0/score.json"
    ).read_bytes()


def test_estimate_counts_only_remaining_generations(study_directory, tmp_path, monkeypatch, capsys):
    output_directory = shutil.copytree(study_directory, tmp_path / "out")
    extended_study = STUDY_TOML.replace('vision = "vae",', 'vision = "vae", generations = 6,')
    (study_path := tmp_path / "longer.toml").write_text(extended_study)
    monkeypatch.setattr(
        estimate,
        "_measure_search_timings",
        lambda env_config, settings: estimate._SearchTimings(episode=1, dream=0, update=100),
    )
    main(["reproduce", "--study", str(study_path), "--out", str(output_directory), "--dry-run"])
    # Two generations of 8 episodes, a hard-seed search of 4, a validation of 2 and a test of 2. The memory is frozen.
    assert "1 of 4 runs and 0 vision models to train, 1 at a time: about 0:00:24 " in capsys.readouterr().err


def test_thesis_study_is_valid_and_any_task_count_partitions_it(tmp_path):
    plans = plan_study(read_study(THESIS_STUDY), THESIS_STUDY, tmp_path, smoke=False)
    for task_count in (1, 7, 500):
        assigned_paths = [
            plan.run_directory.path
            for task_index in range(task_count)
            for plan in select_task_plans(plans, task_index, task_count)
        ]
        assert sorted(assigned_paths) == sorted({plan.run_directory.path for plan in plans})


def test_settings_from_inherits_row_settings(tmp_path):
    (study_path := tmp_path / "s.toml").write_text(
        """settings = {latents = 4, delta = 4, trials = 4, pool = 4}
        rows = [
            {name = 'a', settings = {latents = 1, delta = 1}},
            {name = 'b', settings_from = 'a', settings = {delta = 2}},
            {name = 'c', settings_from = 'b', settings = {trials = 3}},
        ]"""
    )
    run_settings = [
        plan.settings for plan in plan_study(read_study(study_path), study_path, tmp_path / "out", smoke=False)
    ]
    actual = [(settings.latents, settings.delta, settings.trials, settings.pool) for settings in run_settings]
    assert actual == [(1, 1, 4, 4), (1, 2, 4, 4), (1, 2, 3, 4)]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "rows"),
        ("[[rows]]\nname = 'a'\nsetings = {}", "setings"),
        ("[[rows]]\nname = 'a'\n[[rows]]\nname = 'b'\nsettings = {sigam = 1}", "row 'b': unknown setting 'sigam'"),
        ("[[rows]]\nname = 'a b'\n[[rows]]\nname = 'a b'", "'a b' needs a name"),
        ("[[rows]]\nname = ''", "needs a name"),
        ("[[rows]]\nname = 'a'\nsettings = {seed = 1}", "seeds = "),
        (f"seeds = {list(range(10_001))}\n[[rows]]\nname = 'a'", "has 10001 runs; expected at most 10000"),
        ("rows = [{name = 'a'}]\nclaims = [{text = 'c', higher = 'a', lower = 'A'}]", "'A', which is not a row"),
        ("rows = [{name = 'a'}]\nclaims = [{text = 'c', higher = 'a', lower = 'a', measure = 'joy'}]", "mean return"),
        ("rows = [{name = 'a', settings_from = 'b'}, {name = 'b'}]", "settings_from='b'; expected the name"),
    ],
    ids=range(10),
)
def test_invalid_study_is_rejected_before_writing(tmp_path, text, expected_message):
    (tmp_path / "s.toml").write_text(text)
    assert expected_message in get_cli_error("reproduce", "--study", tmp_path / "s.toml", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_unrelated_directory_is_rejected(tmp_path):
    (tmp_path / "notes.txt").write_text("existing content")
    assert "something other" in get_cli_error("reproduce", "--out", tmp_path)
    assert "no mindseye run" in get_cli_error("report", tmp_path)
    assert read_directory_files(tmp_path) == {"notes.txt": b"existing content"}


def test_report_files_escape_names_and_have_correct_intervals(study_directory):
    files_directory = study_directory / "report-files"
    assert {path.stem for path in files_directory.glob("*.pdf")} | {"runs"} == {
        path.stem for path in files_directory.glob("*.csv")
    }
    with (files_directory / "racing-learning-1-1.csv").open(encoding="utf-8") as file:
        assert list(csv.reader(file))[1][0] == f"'{INJECTION_NAME}"
    first_mean, second_mean = (
        json.loads(path.read_text())["mean"] for path in study_directory.glob("img*/*/score.json")
    )
    table = (files_directory / "racing-scores-1.tex").read_text(encoding="utf-8")
    assert r"\$a\_\{ \& 50\%" in table
    # Student's t
    assert rf"{(first_mean + second_mean) / 2:.1f} $\pm$ {12.7062 * abs(first_mean - second_mean) / 2:.1f}" in table


def test_report_lists_every_run_and_evaluates_claims(study_directory):
    with (study_directory / "report-files/runs.csv").open(encoding="utf-8") as file:
        runs = list(csv.DictReader(file))
    assert [run["row"] for run in runs] == [f"'{INJECTION_NAME}", f"'{INJECTION_NAME}", "no memory", "VAE"]
    assert set(MEASURES) - set(runs[0]) == {"wall contacts", "cells"}
    score = json.loads((study_directory / "vae/seed-0/score.json").read_text())
    assert float(runs[3]["mean return"]) == pytest.approx(score["mean"], abs=1e-3)
    claim_columns = (
        (study_directory / "report-files/study-claims.tex").read_text(encoding="utf-8").splitlines()[4].split(" & ")
    )
    difference = float(runs[3]["steering jitter"]) - float(runs[2]["steering jitter"])
    assert claim_columns[1] == "undecided" and float(claim_columns[2]) == pytest.approx(difference, abs=1e-3)


@pytest.mark.parametrize(
    ("higher", "lower", "expected"),
    [  # Standard deviations of 1 give 4 degrees of freedom, and 2.776 * sqrt(2 / 3) = 2.27.
        ([4, 5, 6], [1, 2, 3], ("+3.00 ± 2.27", "held")),
        ([3, 4, 5], [1, 2, 3], ("+2.00 ± 2.27", "undecided")),
        ([1, 2, 3], [4, 5, 6], ("-3.00 ± 2.27", "not held")),
        ([0, 0, 0], [1, 2, 3], ("-2.00 ± 2.48", "undecided")),  # 2 degrees of freedom: 4.303 * sqrt(1 / 3)
        ([0, 0], [0, 0], ("+0.00 ± 0.00", "undecided")),
        ([0, 0], [-75, -75], ("+75.00 ± 0.00", "held")),
        ([900], [1, 2, 3], ("+898.00", "undecided")),
        ([], [1, 2, 3], ("not measured", "undecided")),
    ],
)
def test_verdict_follows_welch_interval(higher, lower, expected):
    assert compute_verdict(higher, lower, 2) == expected


def test_latent_step_is_1_for_noise_and_chord_length_for_circle():
    noise = np.random.default_rng(0).normal(size=(5000, 8))
    angles = np.arange(100) * np.pi / 50
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    actual = [compute_latent_step([Trajectory(latents, None, None)]) for latents in (noise, circle)]
    assert actual == pytest.approx([1, 2 * np.sin(np.pi / 100) / np.sqrt(2)], rel=0.02)


def test_view_error_is_1_for_context_mean_and_lower_for_trained_gqn(smoke_run):
    context_mean_model = SimpleNamespace(imagine=lambda context, poses: context.float().mean(1))
    assert compute_view_error(context_mean_model, BatchedRacingEnv(), 3) == pytest.approx(1)
    assert compute_view_error(load_vision(smoke_run.run_directory), BatchedRacingEnv(), 3) < 1


def check_report_in_chromium(report_path, video_count, plot_count):
    chromium = shutil.which("chromium") or pytest.skip("requires Chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(offline=True, viewport={"width": 375, "height": 700})
        unexpected_events = []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda payload: unexpected_events.append(payload))
        page.on(
            "request", lambda request: request.url == report_path.as_uri() or unexpected_events.append(request.url[:99])
        )
        page.goto(report_path.as_uri())
        assert page.locator("video").count() == video_count and page.locator(".plot img").count() == plot_count
        page.evaluate("Promise.all([...document.querySelectorAll('video')].map(video => video.play()))")
        page.wait_for_function("[...document.querySelectorAll('video')].every(video => video.played.length)")
        assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        screenshots = [page.locator(".sheet").first.screenshot()]
        for slider in page.locator(".control").first.locator("input").all():
            slider.fill("0")
            screenshots.append(page.locator(".sheet").first.screenshot())
        assert len(set(screenshots)) == 4
        assert not [payload for payload in unexpected_events if not str(payload).startswith("data:")]
        return page.inner_text("body")


def test_report_works_offline_on_mobile_viewport_and_escapes_names(study_directory):
    text = check_report_in_chromium(study_directory / "report.html", video_count=6, plot_count=3)
    assert f"{INJECTION_NAME}!" in text and "<b>Tiny</b>" in text and "umap-learn" in text


def test_standalone_runs_are_grouped_and_unfinished_runs_are_listed(study_directory, tmp_path):
    for name, pattern in {
        "a": "img*/seed-0",
        "b": "img*/seed-1",
        "copy": "img*/seed-0",
        "unfinished": "vae/seed-0",
    }.items():
        shutil.copytree(next(study_directory.glob(pattern)), tmp_path / name)
    (tmp_path / "unfinished/score.json").unlink()
    inputs = find_report_inputs([tmp_path, tmp_path / "a"])
    assert [row.name for row in inputs.rows] == ["a, b", "copy"] and inputs.unfinished == ["unfinished"]


@pytest.mark.slow
def test_thesis_study_runs_with_smoke_preset(tmp_path):
    main(["reproduce", "--out", str(tmp_path), "--preset=smoke", "--seeds", "0"])
    text = check_report_in_chromium(tmp_path / "report.html", video_count=10, plot_count=16)
    assert all(f"Video 4.{number}" in text for number in range(1, 9))
    assert all(f"Figure 4.{number}" in text for number in range(1, 6))

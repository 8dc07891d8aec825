"""A stored run is never confused with another, and a finished result is never lost."""

import json
import shutil
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import pytest
import toy_envs
from conftest import MINIMAL_SETTINGS, get_cli_error, get_train_arguments, read_directory_files

import mindseye
from mindseye import MindseyeError
from mindseye.cli import main
from mindseye.rollout import shard_cache, workers
from mindseye.storage import files
from mindseye.storage.run_directory import RunDirectory
from mindseye.study import runner as study_runner
from mindseye.study.definition import read_study
from mindseye.training import run


def get_study_arguments(directory, settings, rows=({"name": "row"},)):
    study_path = directory.with_suffix(".toml")
    study_path.write_bytes(msgspec.toml.encode({"env": "BrightHalf-v0", "settings": settings, "rows": rows}))
    return ["reproduce", "--out", str(directory), "--study", str(study_path), "--workers=1", "--task=0/1"]


def read_agent_and_score(directory):
    return [(directory / name).read_bytes() for name in ("agent.safetensors", "score.json")]


def interrupt_after_checkpoints(patch, checkpoint_count):
    save_checkpoint = RunDirectory.save_checkpoint
    remaining = iter(range(checkpoint_count))

    def save_or_interrupt(*arguments):
        if next(remaining, None) is None:
            raise KeyboardInterrupt
        save_checkpoint(*arguments)

    patch.setattr(shard_cache, "CHECKPOINT_SECONDS", 0)
    patch.setattr(RunDirectory, "save_checkpoint", save_or_interrupt)


@pytest.fixture(autouse=True)
def _run_studies_in_process(monkeypatch):
    monkeypatch.setattr(
        study_runner, "open_local_executor", lambda *_, **__: workers.open_local_executor(1, processes=False)
    )
    for name in ("estimate_vision_seconds", "estimate_search_seconds"):
        monkeypatch.setattr(study_runner, name, lambda *_: 0)


@pytest.fixture(scope="module")
def get_fresh_run(tmp_path_factory):
    @cache
    def train_once(items):
        main(get_train_arguments(directory := tmp_path_factory.mktemp("fresh") / "run", dict(items)))
        return directory

    return lambda settings: train_once(frozenset(settings.items()))


@pytest.fixture
def run_directory(get_fresh_run, tmp_path):
    return shutil.copytree(get_fresh_run(MINIMAL_SETTINGS), tmp_path / "run")


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("get_arguments", [get_train_arguments, get_study_arguments], ids=["run", "study"])
def test_any_sequence_of_user_actions_gives_fresh_result_or_error(tmp_path, get_fresh_run, get_arguments, seed):
    rng = np.random.default_rng(seed)
    directory = tmp_path / "out"
    settings = dict(MINIMAL_SETTINGS)
    run_directory = directory if get_arguments is get_train_arguments else directory / "row/seed-0"
    for action in ["run", *rng.choice(["change", "remove", "delete", "truncate", "interrupt", "raise", "run"], 6)]:
        requested_settings = dict(settings)
        if action == "change":
            requested_settings["sigma"] = 0.2
        elif action == "remove":
            del requested_settings["sigma"]
        elif action in ("delete", "truncate"):
            path = rng.choice(sorted(path for path in directory.rglob("[!.]*") if path.is_file()))
            path.unlink() if action == "delete" else path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        elif action == "raise":
            requested_settings["generations"] = settings["generations"] = settings["generations"] + 1
        elif action == "interrupt":
            with pytest.MonkeyPatch.context() as patch, suppress(SystemExit):
                interrupt_after_checkpoints(patch, rng.integers(2))
                main(get_arguments(directory, settings | {"generations": 400}))
            requested_settings["generations"] = settings["generations"] = settings["generations"] + int(rng.integers(2))
        files_before = {
            name: data
            for name, data in read_directory_files(directory).items()
            if name.endswith((".safetensors", "score.json"))
        }
        try:
            main(get_arguments(directory, requested_settings))
        except SystemExit as exit_error:
            assert isinstance(exit_error.code, str) and "\n" not in exit_error.code and files_before, action
            assert files_before.items() <= read_directory_files(directory).items(), action
        else:
            assert read_agent_and_score(run_directory) == read_agent_and_score(get_fresh_run(requested_settings)), (
                action
            )


def test_omitted_setting_is_rejected_by_name(run_directory, capsys):
    settings = {name: value for name, value in MINIMAL_SETTINGS.items() if name != "sigma"}
    assert "sigma=0.3 (expected 0.5)" in get_cli_error(*get_train_arguments(run_directory, settings))
    main(["train", "BrightHalf-v0", "--out", str(run_directory), "--workers=1"])
    assert "sigma=0.5" in capsys.readouterr().err


@pytest.mark.parametrize("file_format", [1, 2, 3])
def test_full_study_rejects_smoke_runs(tmp_path, file_format):
    settings = {
        name: MINIMAL_SETTINGS[name] for name in ("vision_batch", "latents", "encoder_hidden", "decoder_hidden")
    }
    arguments = get_study_arguments(tmp_path / "out", settings)
    (plan,) = study_runner.plan_study(read_study(tmp_path / "out.toml"), tmp_path, tmp_path / "out", smoke=True)
    with plan.run_directory.acquire_lock(plan.env_config, plan.settings, plan.preset, plan.overrides):
        if file_format == 1:
            plan.run_directory.write_json(
                "manifest.json", {"mindseye_format": 1, "task": {"env": "BrightHalf-v0"}, "preset": "default"}
            )
    (tmp_path / "out/study.json").write_text('{"rows": [{"name": "row"}]}')
    main([*arguments, "--dry-run", "--preset=smoke"])
    assert "vision_steps=3200 (expected 500)" in get_cli_error(*arguments, "--dry-run")


def test_edited_settings_file_is_rejected(run_directory):
    path = run_directory / "settings.toml"
    path.write_text(path.read_text().replace("repeat = 1", "repeat = 3"))
    for arguments in (("train", "BrightHalf-v0", "--out", run_directory), ("report", run_directory)):
        assert "was edited after the run started: repeat=3 (expected 1)" in get_cli_error(*arguments)


@pytest.mark.parametrize("stage", ["vision", "search"])
def test_finished_run_without_checkpoint_is_preserved_and_cannot_continue(run_directory, stage):
    (run_directory / f"{stage}.safetensors").unlink()
    files_before = read_directory_files(run_directory)
    main(get_train_arguments(run_directory, MINIMAL_SETTINGS))
    message = get_cli_error(*get_train_arguments(run_directory, MINIMAL_SETTINGS | {"generations": 3}))
    assert f"{stage}.safetensors is missing" in message
    assert read_directory_files(run_directory) == files_before


def test_finished_run_does_not_repeat_final_test(run_directory, monkeypatch):
    monkeypatch.setattr(run, "score_agent", lambda *_: pytest.fail("score_agent was called again"))
    main(get_train_arguments(run_directory, MINIMAL_SETTINGS))


def test_generations_can_be_lowered_to_completed_count(tmp_path, get_fresh_run):
    settings = MINIMAL_SETTINGS | {"validate_every": 1000}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        interrupt_after_checkpoints(patch, 3)
        main(get_train_arguments(tmp_path / "run", settings | {"generations": 400}))
    message = get_cli_error(*get_train_arguments(tmp_path / "run", settings | {"generations": 1}))
    assert "generations=1 (expected 2)" in message
    main(get_train_arguments(tmp_path / "run", settings))
    assert read_agent_and_score(tmp_path / "run") == read_agent_and_score(get_fresh_run(settings))


def test_vision_model_from_another_env_is_reported_and_recorded(run_directory, get_fresh_run, tmp_path, capsys):
    options = {"workers": 1, **MINIMAL_SETTINGS}
    mindseye.train(toy_envs.BrightHalfEnv, tmp_path / "other", vision_from=run_directory, **options)
    assert "was trained in BrightHalf-v0, not in factory" in capsys.readouterr().err
    assert json.loads((tmp_path / "other/manifest.json").read_text())["vision_env"] == "BrightHalf-v0"
    with pytest.raises(MindseyeError, match="another vision model"):
        mindseye.train(
            toy_envs.BrightHalfEnv,
            tmp_path / "other",
            vision_from=get_fresh_run(MINIMAL_SETTINGS | {"seed": 1}),
            **options,
        )


def test_new_seeds_preserve_earlier_seeds_in_study(tmp_path):
    arguments = get_study_arguments(tmp_path / "out", MINIMAL_SETTINGS)
    main(arguments)
    main([*arguments, "--seeds", "3"])
    runs = read_study(tmp_path / "out/study.json").list_runs(tmp_path / "out")
    assert [seed for _, seed, path in runs if (path / "score.json").exists()] == [0, 3]


def test_failed_run_is_reported_and_study_continues(tmp_path):
    rows = [{"name": "faulty", "env_arguments": {"nan_seed": 900_000_000}}, {"name": "C++"}, {"name": "C#"}]
    message = get_cli_error(*get_study_arguments(tmp_path / "out", MINIMAL_SETTINGS, rows))
    assert "1 of 3 runs" in message
    assert "faulty" in message
    assert "nan at step 1 of the episode with seed 900000000" in message
    assert len(list(tmp_path.glob("out/c*/seed-0/score.json"))) == 2


def test_slurm_task_trains_unfinished_unlocked_runs(tmp_path, monkeypatch, capsys):
    arguments = get_study_arguments(tmp_path / "out", MINIMAL_SETTINGS, [{"name": "a"}, {"name": "b"}])[:-1]
    for name, value in {"ID": 4, "MIN": 0, "MAX": 26, "COUNT": 14}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    plan = study_runner.plan_study(read_study(tmp_path / "out.toml"), tmp_path, tmp_path / "out", smoke=False)[0]
    with plan.run_directory.acquire_lock(plan.env_config, plan.settings):
        (tmp_path / "out/study.json").write_text('{"rows": [{"name": "a"}]}')
        main(arguments)
        assert ".mindseye.lock" in get_cli_error("train", "BrightHalf-v0", "--out", plan.run_directory.path)
    assert [path.parts[-3] for path in tmp_path.glob("out/*/*/score.json")] == ["b"]
    main(arguments)
    assert (plan.run_directory.path / "score.json").exists() and "1 of 2 runs" in capsys.readouterr().err


def test_new_run_directory_may_contain_logs_and_configuration(tmp_path):
    contents = dict.fromkeys(("train.log", "nohup.out", "slurm-123.out", ".gitkeep", "config.toml"), b"")
    (directory := tmp_path / "run").mkdir()
    for name in contents:
        (directory / name).touch()
    main(get_train_arguments(directory, MINIMAL_SETTINGS))
    assert contents.items() < read_directory_files(directory).items()


def test_agent_file_with_corrupt_weights_or_wrong_keys_is_rejected(run_directory, tmp_path):
    data = (run_directory / "agent.safetensors").read_bytes()
    unknown_key_tree, missing_key_tree = (files.unpack_tree("agent", data, "") for _ in range(2))
    unknown_key_tree["architecture"]["depth"] = 3
    del missing_key_tree["interface"]["dead_zone"]
    cases = {
        "checksum": data[:-9000] + bytes(1000) + data[-8000:],
        "unknown architecture keys.*depth": files.pack_tree("agent", unknown_key_tree),
        "lacks the interface keys.*dead_zone": files.pack_tree("agent", missing_key_tree),
    }
    for expected_message, content in cases.items():
        (tmp_path / "agent").write_bytes(content)
        with pytest.raises(MindseyeError, match=expected_message):
            mindseye.load(tmp_path / "agent")


@pytest.mark.parametrize("name", ["metrics.jsonl", "score.json"])
def test_corrupt_file_is_reported_by_report_and_rewritten_by_train(run_directory, name):
    expected = (run_directory / name).read_bytes()
    (run_directory / name).write_bytes(expected[:40])
    assert f"{name} is missing or corrupt" in get_cli_error("report", run_directory, "--workers=1")
    main(get_train_arguments(run_directory, MINIMAL_SETTINGS))
    assert (run_directory / name).read_bytes() == expected


@pytest.mark.parametrize("file_format", [1, 2, 3])
def test_stored_run_loads_reproduces_actions_and_resumes(tmp_path, file_format):
    directory = shutil.copytree(Path(__file__).parent / f"format_{file_format}_run", tmp_path / "run")
    agent = mindseye.load(directory)
    frame = np.arange(96 * 96 * 3).reshape(96, 96, 3).astype(np.uint8)
    actions = [agent.act(frame) for _ in range(9)]
    np.testing.assert_allclose(actions[-1], json.loads((directory / "expected_action.json").read_text()), atol=1e-4)
    main(["train", "racing", "--out", str(directory), "--workers=1", "--generations=3"])
    assert [row["step"] for row in RunDirectory(directory).read_metrics() if row["stage"] == "search"] == [1, 2, 3]
    assert RunDirectory(directory).read_manifest().mindseye_format == files.FORMAT_VERSION

"""One function for each command. Each imports torch only after it has validated its arguments."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mindseye import api
from mindseye.bench import run_benchmark_groups
from mindseye.cli.output import format_benchmark_results, format_score
from mindseye.config.compute import ComputeOptions
from mindseye.envs.selection import EnvSelection
from mindseye.errors import MindseyeError
from mindseye.storage.files import write_atomically
from mindseye.storage.run_directory import VIDEO_FILE, RunDirectory
from mindseye.study.definition import THESIS_STUDY, read_study
from mindseye.training.plan import plan_run


def run_train_command(
    env: str,
    layouts: list[Path] | None,
    generated: bool,
    env_arguments: dict[str, Any] | None,
    output_directory: Path,
    preset: str | None,
    config: Path | None,
    vision_from: Path | None,
    compute: ComputeOptions,
    **overrides: Any,
) -> None:
    """Start or resume a run, and print its test score. `overrides` are the settings that were given as flags."""
    selection = EnvSelection(env, layouts, generated, env_arguments)
    plan = plan_run(selection, output_directory, overrides, preset, vision_from, config_path=config)

    from mindseye.training.run import execute_run

    print(format_score(execute_run(plan, compute)))
    print(f"Video of the first test episode: {output_directory / VIDEO_FILE}")


def run_evaluate_command(agent_source: str, as_json: bool, compute: ComputeOptions, **options: Any) -> None:
    """Print an agent's score. `options` are keyword arguments of `mindseye.evaluate`."""
    score = api.evaluate(agent_source, **options, **compute._asdict())
    print(json.dumps(score) if as_json else format_score(score))


def _validate_output_path(output_path: Path, suffix: str, overwrite: bool) -> None:
    if output_path.suffix.lower() != suffix:
        raise MindseyeError(f"--out is {output_path.name!r}; expected a file name that ends in {suffix}")
    if output_path.is_dir() or (output_path.exists() and not overwrite):
        raise MindseyeError(f"{output_path} exists; choose another --out, or pass --overwrite to replace a file")


def run_watch_command(
    agent_source: str,
    seed: int,
    output_path: Path,
    overwrite: bool,
    cluster: str | None,
    dream: bool,
    **env_options: Any,
) -> None:
    """Record a video of one episode, and print its return. `env_options` are the fields of `EnvSelection`."""
    _validate_output_path(output_path, ".mp4", overwrite)

    from mindseye.report.dream_video import record_dream_video
    from mindseye.rollout.devices import Devices
    from mindseye.rollout.video import submit_episode_video
    from mindseye.rollout.workers import limit_to_one_thread, open_worker_pool

    agent = api.load(agent_source)
    env_config = EnvSelection(**env_options).resolve(agent.env_config, merge_arguments=True)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    if dream:
        with limit_to_one_thread():
            episode_return = record_dream_video(agent, RunDirectory(Path(agent_source)), env_config, seed, output_path)
    else:
        with open_worker_pool(ComputeOptions(1, "cpu", cluster), Devices()) as pool:
            video, episode_return = submit_episode_video(agent, env_config, seed, pool).result()
        write_atomically(output_path, video)
    print(f"{output_path}: seed {seed}, return {episode_return:.1f}")


def run_export_command(agent_source: str, output_path: Path, overwrite: bool) -> None:
    """Export an agent to ONNX, and print the file's path."""
    _validate_output_path(output_path, ".onnx", overwrite)

    from mindseye.interop.onnx_file import export_onnx

    agent = api.load(agent_source)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    export_onnx(agent, output_path)
    print(output_path)


def run_report_command(
    input_directories: list[Path], output_directory: Path | None, compute: ComputeOptions, env: str | None = None
) -> None:
    """Write the HTML report, and print its path."""
    if len(input_directories) > 1 and not output_directory:
        raise MindseyeError(f"--out is required for a report on {len(input_directories)} directories")

    from mindseye.report import write_report

    print(write_report(input_directories, output_directory or input_directories[0], compute, env))


def run_reproduce_command(
    output_directory: Path,
    study_path: Path | None,
    preset: str | None,
    seeds: list[int] | None,
    array_task: tuple[int, int] | None,
    dry_run: bool,
    compute: ComputeOptions,
) -> None:
    """Train a study's unfinished runs, and write its report. `array_task` is a task index and the task count."""
    study_path = study_path or THESIS_STUDY
    study = read_study(study_path)

    from mindseye.study.runner import plan_study, run_study, select_seeds, select_task_plans

    if seeds:
        select_seeds(study, seeds, output_directory)
    all_plans = plan_study(study, study_path, output_directory, smoke=preset == "smoke")
    assigned_plans = [plan for plan in all_plans if not seeds or plan.settings.seed in seeds]
    is_array_task = bool(array_task) or "SLURM_ARRAY_TASK_ID" in os.environ
    if array_task:
        assigned_plans = select_task_plans(assigned_plans, *array_task)
    elif is_array_task:  # Each SLURM task starts at its own offset, then trains every unfinished, unlocked run.
        task_id, min_id, max_id = (int(os.environ[f"SLURM_ARRAY_TASK_{key}"]) for key in ("ID", "MIN", "MAX"))
        ordered_plans = select_task_plans(assigned_plans, 0, 1)
        offset = len(ordered_plans) * (task_id - min_id) // (max_id - min_id + 1)
        assigned_plans = ordered_plans[offset:] + ordered_plans[:offset]
    run_study(study, all_plans, assigned_plans, output_directory, compute, dry_run, is_array_task)
    if not (dry_run or is_array_task):
        run_report_command([output_directory], None, compute)


def run_bench_command(groups: list[str], as_json: bool, workers: int | None) -> None:
    """Run the benchmarks in `groups`, and print the results."""
    results = run_benchmark_groups(groups, workers)
    print(json.dumps(results) if as_json else format_benchmark_results(results))


COMMANDS: Mapping[str, Callable[..., None]] = {
    "train": run_train_command,
    "evaluate": run_evaluate_command,
    "watch": run_watch_command,
    "export": run_export_command,
    "report": run_report_command,
    "reproduce": run_reproduce_command,
    "bench": run_bench_command,
}
"""Each function takes its command's parsed arguments as keyword arguments."""

"""Training a study's runs in parallel, one on each core."""

import traceback
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import redirect_stderr
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec

from mindseye.config.compute import ComputeOptions
from mindseye.config.settings import VISION_SETTING_NAMES
from mindseye.envs.defaults import get_preset_values
from mindseye.envs.registry import get_definition
from mindseye.envs.selection import EnvSelection
from mindseye.errors import MindseyeError
from mindseye.log import logger
from mindseye.rollout.devices import choose_devices
from mindseye.rollout.resources import get_default_worker_count
from mindseye.rollout.workers import limit_to_one_thread, open_local_executor
from mindseye.storage.files import write_atomically
from mindseye.storage.run_directory import RunDirectory, RunLockedError, list_unignored_names
from mindseye.study.definition import STUDY_FILE, Study, read_study
from mindseye.study.estimate import estimate_search_seconds, estimate_vision_seconds
from mindseye.training.factories import create_agent, create_checked_env
from mindseye.training.plan import RunPlan, plan_run
from mindseye.training.run import execute_run

_LOG_SUFFIX = ".log.txt"


def select_seeds(study: Study, seeds: Sequence[int], output_directory: Path) -> None:
    """Set each row's seeds to those already started in `output_directory`, which the report keeps, then `seeds`."""
    stored_path = output_directory / STUDY_FILE
    stored_runs = read_study(stored_path).list_runs(output_directory) if stored_path.exists() else []
    for row in study.rows:
        started_seeds = [
            seed for stored_row, seed, path in stored_runs if stored_row.name == row.name and path.exists()
        ]
        row.seeds = list(dict.fromkeys([*started_seeds, *seeds]))


def plan_study(study: Study, study_path: Path, output_directory: Path, smoke: bool) -> list[RunPlan]:
    """Return a plan for each run. Layouts are relative to `study_path`, and `smoke` applies the smoke preset last.

    Raises `MindseyeError` if `output_directory` has other content, or if any run is invalid or cannot be resumed.
    """
    if (output_directory / STUDY_FILE).exists():
        read_study(output_directory / STUDY_FILE)
    elif output_directory.exists() and list_unignored_names(output_directory):
        raise MindseyeError(f"{output_directory} contains something other than a mindseye study; use a new --out")
    plans = []
    for row, seed, run_path in study.list_runs(output_directory):
        env = row.env or study.env
        layouts = [study_path.parent / name for name in row.layouts]
        smoke_values = get_preset_values(env, "smoke", None) if smoke else {}
        overrides = study.settings | row.settings | smoke_values | {"seed": seed}
        try:
            selection = EnvSelection(env, layouts, row.generated, row.env_arguments)
            plan = plan_run(selection, run_path, overrides, row.preset or study.preset or "default", in_study=True)
            plan.run_directory.check_resumable(plan.env_config, plan.settings)
            create_checked_env(plan.env_config, plan.settings, create_agent(plan.env_config, plan.settings).interface)
        except MindseyeError as error:
            raise MindseyeError(f"{study_path}, row {row.name!r}: {error}") from None
        plans.append(plan)
    return plans


def get_vision_key(plan: RunPlan) -> tuple:
    """Return a key that is equal for two plans only if they train identical vision models."""
    if plan.settings.trains_vision_online:  # The vision model then depends on the whole search.
        return (plan.run_directory.path,)
    names = *VISION_SETTING_NAMES, "seed", "generated_share"
    if not get_definition(plan.env_config.env).samples_views:  # It then trains on episodes of random actions.
        names = *names, "repeat", "observation_key", "patience"
    return plan.env_config, *(getattr(plan.settings, name) for name in names)


def _group_by_vision(plans: Sequence[RunPlan]) -> list[list[RunPlan]]:
    groups: dict[tuple, list[RunPlan]] = {}
    for plan in plans:
        groups.setdefault(get_vision_key(plan), []).append(plan)
    return list(groups.values())


def select_task_plans(plans: Sequence[RunPlan], task_index: int, task_count: int) -> list[RunPlan]:
    """Return the plans of one task of a job array. Plans with the same vision model share a task where possible."""
    ordered_plans = [plan for group in _group_by_vision(plans) for plan in group]
    return ordered_plans[task_index * len(plans) // task_count : (task_index + 1) * len(plans) // task_count]


def _execute_logged_run(plan: RunPlan, compute: ComputeOptions, only_vision: bool) -> dict[str, Any]:
    # The log is outside the run directory, which must be empty when its lock is first acquired.
    log_path = plan.run_directory.path.with_name(plan.run_directory.path.name + _LOG_SUFFIX)
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with log_path.open("a", buffering=1) as file, redirect_stderr(file):
        try:
            return execute_run(plan, compute, only_vision)
        except MindseyeError:
            raise
        except Exception as error:  # It may not unpickle in the parent, and its traceback belongs in the log.
            traceback.print_exc()
            raise MindseyeError(f"{type(error).__name__}: {error} (see {log_path})") from None


def _estimate_core_seconds(vision_plans: Sequence[RunPlan], search_plans: Sequence[RunPlan]) -> float:
    with limit_to_one_thread():
        vision_seconds = sum(
            estimate_vision_seconds(plan.env_config, plan.settings, plan.run_directory.get_completed_steps("vision"))
            for plan in vision_plans
        )
        search_seconds = sum(
            estimate_search_seconds(plan.env_config, plan.settings, plan.run_directory.get_completed_steps("search"))
            for plan in search_plans
        )
    return vision_seconds + search_seconds


def run_study(
    study: Study,
    all_plans: list[RunPlan],
    assigned_plans: list[RunPlan],
    output_directory: Path,
    compute: ComputeOptions,
    dry_run: bool,
    skip_locked: bool,
) -> None:
    """Train the unfinished `assigned_plans`, reusing matching vision checkpoints from `all_plans`.

    `dry_run` stops after logging the time estimate. With `skip_locked`, a run that another process has locked does not
    count as failed. A failed run does not stop the others: `MindseyeError` is raised at the end, naming each one.
    """
    groups = _group_by_vision([plan for plan in assigned_plans if not plan.run_directory.is_scored(plan.settings)])
    vision_sources = {get_vision_key(plan): plan.run_directory for plan in all_plans if plan.run_directory.has_vision()}
    pending_plans = [plan for group in groups for plan in group]
    remaining_count = len(pending_plans)
    process_count = max(min(compute.workers or get_default_worker_count(), remaining_count), 1)
    for plan in pending_plans:  # Rejects an unusable device before any run starts.
        choose_devices(compute, plan.env_config.env, plan.settings)
    vision_plans = [group[0] for group in groups if get_vision_key(group[0]) not in vision_sources]
    duration = timedelta(seconds=round(_estimate_core_seconds(vision_plans, pending_plans) / process_count))
    logger.info(
        f"{remaining_count} of {len(assigned_plans)} runs and {len(vision_plans)} vision models to train, "
        f"{process_count} at a time: about {duration} on this CPU if every episode runs its full length"
    )
    if dry_run:
        return
    output_directory.mkdir(parents=True, exist_ok=True)
    write_atomically(output_directory / STUDY_FILE, msgspec.json.encode(study), shared=True)
    run_compute = compute._replace(workers=1)
    failures = []
    with open_local_executor(process_count, processes=True) as executor:
        # A list is a group that waits for the vision model of its first plan.
        jobs: dict[Future, RunPlan | list[RunPlan]] = {}

        def submit_group(group: list[RunPlan], vision_source: RunDirectory | None) -> None:
            for plan in group:
                future = executor.submit(
                    _execute_logged_run, plan._replace(vision_from=vision_source), run_compute, False
                )
                jobs[future] = plan

        for group in groups:
            if vision_source := vision_sources.get(get_vision_key(group[0])):
                submit_group(group, vision_source)
            else:
                jobs[executor.submit(_execute_logged_run, group[0], run_compute, True)] = group
        while jobs:
            for future in wait(jobs, return_when=FIRST_COMPLETED).done:
                job = jobs.pop(future)
                error = future.exception()
                if isinstance(error, BrokenExecutor):
                    raise error
                if isinstance(job, list):  # After an error, each run trains its own vision model or reports the cause.
                    submit_group(job, None if error else job[0].run_directory)
                    continue
                remaining_count -= 1
                outcome = f"{future.result()['mean']:.1f}" if not error else " ".join(f"failed: {error!s}".split())
                if skip_locked and isinstance(error, RunLockedError):
                    outcome = "skipped, since another process is training it"
                elif error:
                    failures.append(f"{job.run_directory.path} {outcome}")
                logger.info(f"{job.run_directory.path}: {outcome}; {remaining_count} runs left")
    if failures:
        raise MindseyeError(f"{len(failures)} of {len(pending_plans)} runs did not finish: {'; '.join(failures)}")

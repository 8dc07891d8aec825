"""Assembling and writing the report."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jinja2
import matplotlib

from mindseye.config.compute import ComputeOptions
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.registry import get_definition
from mindseye.envs.selection import EnvSelection
from mindseye.errors import MindseyeError
from mindseye.log import logger
from mindseye.progress import show_progress
from mindseye.report import sections
from mindseye.report.claims import add_claims, write_runs_csv
from mindseye.report.inputs import Row, find_report_inputs
from mindseye.report.items import ReportSection
from mindseye.report.measures import measure_rows
from mindseye.report.output import FILES_DIRECTORY, PAGE_FILE, stage_report_files
from mindseye.report.plots import PLOT_STYLE
from mindseye.rollout.devices import Devices, choose_devices
from mindseye.rollout.workers import WorkerPool, open_worker_pool
from mindseye.storage.files import write_atomically


def _populate_section(section: ReportSection, rows: Sequence[Row], pool: WorkerPool) -> None:
    sections.add_scores(section, rows)
    first_run = rows[0].runs[0]
    try:
        first_run.env  # noqa: B018
    except MindseyeError as error:
        for run in (run for row in rows for run in row.runs):
            run.measures = {"mean return": run.score["mean"]}
        section.add_item("note", "Behavior and videos", f"Omitted: {error} For a report, that option is --env.")
        logger.info(f"The report has only scores for {first_run.env_config.env}: {error}")
        return
    examples = measure_rows(rows, pool)
    sections.add_behavior(section, rows)
    sections.add_prediction_errors(section, examples, pool.executor)
    sections.add_examples(section, examples, pool.executor)
    section.resolve_deferred_items()


def _group_by_env(rows: Sequence[Row], env: str | None) -> dict[EnvConfig, list[Row]]:
    """Group `rows` by environment, after resolving `env` for the runs that have its ID."""
    env_id = env.rpartition(":")[2] if env else None
    rows_by_env: dict[EnvConfig, list[Row]] = defaultdict(list)
    for row in rows:
        for run in row.runs:
            if run.env_config.env == env_id:
                run.env_config = EnvSelection(env).resolve(run.env_config)
        rows_by_env[row.runs[0].env_config].append(row)
    env_ids = [env_config.env for env_config in rows_by_env]
    if env and env_id not in env_ids:
        raise MindseyeError(f"--env is {env}; expected the environment of a run: {', '.join(env_ids)}")
    return rows_by_env


def write_report(
    directories: Sequence[Path], output_directory: Path, compute: ComputeOptions, env: str | None = None
) -> Path:
    """Write a report on the runs and studies under `directories`, and return the path of its page.

    `env` is `MODULE:ID`, for runs whose environment a module registers. Raises `MindseyeError` if no run has finished,
    or if the report would replace files that an earlier report did not write.
    """
    inputs = find_report_inputs(directories)
    rows_by_env = _group_by_env(inputs.rows, env)
    rollout_devices = {env_config: choose_devices(compute, env_config.env).rollout for env_config in rows_by_env}
    report_sections: dict[str, ReportSection] = {}
    with (
        stage_report_files(output_directory) as files_directory,
        open_worker_pool(compute, Devices()) as pool,
        ThreadPoolExecutor(pool.workers) as thread_pool,
        matplotlib.rc_context(PLOT_STYLE),  # type: ignore[arg-type]
        warnings.catch_warnings(),
        show_progress("report", 0, len(rows_by_env)) as update_progress,
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A row's name may have characters that the font lacks.
        for env_config, rows in rows_by_env.items():
            name = env_config.env
            if name in report_sections:
                name += f" {len(report_sections) + 1}"
            labels = get_definition(env_config.env).report_labels
            section = report_sections[name] = ReportSection(
                files_directory, re.sub(r"\W+", "-", name), thread_pool, labels
            )
            _populate_section(section, rows, pool._replace(rollout_device=rollout_devices[env_config]))
            update_progress(len(report_sections), name)
        write_runs_csv(files_directory / "runs.csv", inputs.rows)
        if inputs.comparisons:
            claims_section = ReportSection(files_directory, "study", thread_pool)
            add_claims(claims_section, inputs.comparisons)
            report_sections = {"The study's claims": claims_section} | report_sections
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__ or "", "."), autoescape=True)
    page = templates.get_template("page.html").render(
        inputs=inputs, report_sections=report_sections, files_directory=FILES_DIRECTORY
    )
    page_path = output_directory / PAGE_FILE
    write_atomically(page_path, page.encode())
    return page_path

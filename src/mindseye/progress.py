"""Progress reporting on stderr: a bar on a terminal, and otherwise a periodic line."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

_LOG_INTERVAL_SECONDS = 15


@contextmanager
def show_progress(title: str, initial_work: float, total_work: float) -> Iterator[Callable[[float, str], None]]:
    """Yield `report_progress(completed_work, status)`, where `completed_work` must exceed `initial_work`."""
    console = Console(stderr=True, highlight=False, markup=False)
    columns = TextColumn(f"{title:7}"), BarColumn(20), TaskProgressColumn(), TextColumn("{task.description}")
    start_time = last_log_time = time.monotonic()
    with Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=2) as progress:
        task_id = progress.add_task("", total=total_work, completed=int(initial_work))

        def report_progress(completed_work: float, status: str) -> None:
            nonlocal last_log_time
            now = time.monotonic()
            elapsed_seconds = now - start_time
            if completed_work < total_work:
                remaining_seconds = elapsed_seconds * (total_work - completed_work) / (completed_work - initial_work)
                status += f"  {timedelta(seconds=round(remaining_seconds))} left"
            else:
                status += f"  took {timedelta(seconds=round(elapsed_seconds))}"
            progress.update(task_id, completed=completed_work, description=status)
            is_log_due = now - last_log_time > _LOG_INTERVAL_SECONDS or completed_work == total_work
            if is_log_due and not console.is_terminal:
                last_log_time = now
                console.print(f"{title:7} {completed_work / total_work:4.0%}  {status}", soft_wrap=True)

        yield report_progress

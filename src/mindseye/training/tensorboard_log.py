"""Logging metrics to TensorBoard, if it is installed."""

import importlib.util
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def open_tensorboard_log(
    run_directory: Path, stage_name: str, completed_steps: int
) -> Iterator[Callable[[int, dict[str, float]], None]]:
    """Yield `log_metrics(step, metrics)`. Events that a killed run logged after `completed_steps` are purged."""
    if not importlib.util.find_spec("tensorboard"):
        yield lambda step, metrics: None
        return
    # `SummaryWriter` writes on a background thread, where a full disk would raise an uncaught exception.
    event_pb2 = importlib.import_module("tensorboard.compat.proto.event_pb2")
    summary_pb2 = importlib.import_module("tensorboard.compat.proto.summary_pb2")
    record_writer = importlib.import_module("tensorboard.summary.writer.record_writer")

    def write_event(**fields: Any) -> None:
        writer.write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())
        writer.flush()

    def log_metrics(step: int, metrics: dict[str, float]) -> None:
        values = [{"tag": f"{stage_name}/{name}", "simple_value": value} for name, value in metrics.items()]
        write_event(step=step, summary=summary_pb2.Summary(value=values))

    directory = run_directory / "tensorboard" / stage_name
    directory.mkdir(parents=True, exist_ok=True)
    # TensorBoard reads files in the order of their names.
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    with (directory / f"events.out.tfevents.{seconds}.{nanoseconds:09}").open("wb") as file:
        writer = record_writer.RecordWriter(file)
        write_event(file_version="brain.Event:2")
        write_event(step=completed_steps + 1, session_log=event_pb2.SessionLog(status=event_pb2.SessionLog.START))
        yield log_metrics

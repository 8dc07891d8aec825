"""`mindseye bench`: benchmarks of mindseye and of the installed peers, which are other CarRacing simulators.

Each of `BENCHMARK_GROUPS` is a module whose `run_benchmarks(core_count)` yields `Measurement`s. The modules
`cluster_overhead`, `run_cost` and `sb3_ppo` are scripts: `python -m mindseye.bench.NAME`.
"""

import importlib
import platform
from collections.abc import Sequence
from typing import Any, NamedTuple

from mindseye.errors import MindseyeError
from mindseye.log import logger

BENCHMARK_GROUPS = ("simulators", "training", "scaling", "thesis", "stages", "gpu")
_MAX_DEFAULT_CORE_COUNT = 2


class Measurement(NamedTuple):
    """The result of one benchmark. The field names are keys of `bench --json`."""

    work: str
    """A description of the workload."""
    unit: str
    ours: float
    """mindseye's value, in `unit`."""
    beside: str = ""
    """The name of the baseline, if there is one."""
    theirs: float | None = None
    """The baseline's value, or None if there is no baseline or it is not installed."""


def run_benchmark_groups(groups: Sequence[str], worker_count: int | None) -> dict[str, Any]:
    """Return the object that `bench --json` prints. Raises `MindseyeError` if no benchmark in `groups` can run."""
    from mindseye.rollout.resources import get_default_worker_count
    from mindseye.rollout.workers import limit_to_one_thread

    core_count = worker_count or min(get_default_worker_count(), _MAX_DEFAULT_CORE_COUNT)
    rows = []
    with limit_to_one_thread():
        for group in groups:
            for measurement in importlib.import_module(f"mindseye.bench.{group}").run_benchmarks(core_count):
                logger.info("Measured: %s", measurement.work)
                ratio = measurement.theirs and measurement.ours / measurement.theirs
                rows.append({"group": group, **measurement._asdict(), "ratio": ratio})
    if not rows:
        raise MindseyeError(f"no benchmark in {', '.join(groups)} can run on this machine")
    return {"machine": platform.platform(), "cores": core_count, "rates": rows}

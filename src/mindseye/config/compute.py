"""Workers, device and cluster. They are not among a run's settings, so they may change when the run resumes."""

from typing import Any, NamedTuple

from mindseye.conversion import convert_integer
from mindseye.errors import MindseyeError

MAX_WORKERS = 1024


class ComputeOptions(NamedTuple):
    """The compute arguments of `mindseye.train` and `mindseye.evaluate`, which document them."""

    workers: int | None = None
    """None for every core that is available to the process."""
    device: str = "auto"
    cluster: str | None = None
    simulate_on_gpu: bool = False


def create_compute_options(workers: Any, device: Any, cluster: Any, simulate_on_gpu: Any) -> ComputeOptions:
    """Convert the API's arguments. Raises `MindseyeError` if `workers` or `cluster` is invalid."""
    if not isinstance(cluster, str | None):
        raise MindseyeError(f"cluster is of type {type(cluster).__name__}; expected a scheduler's address")
    workers = None if workers is None else convert_integer("workers", workers, 1, MAX_WORKERS)
    return ComputeOptions(workers, str(device), cluster, bool(simulate_on_gpu))

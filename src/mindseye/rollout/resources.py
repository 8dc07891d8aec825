"""The default worker count, from this process's CPU and memory limits."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import joblib
import psutil

_WORKER_BYTES = 500 * 2**20  # A worker's private memory is about 330 MB.


def _read_cgroup_memory_limits(root: Path) -> Iterator[int]:
    """Yield the limits of this process's cgroups and their ancestors, in version 1 or 2."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            cgroup_path = Path(line.split(":", 2)[2].lstrip("/"))
            for directory in (cgroup_path, *cgroup_path.parents):
                for name in (directory / "memory.max", "memory" / directory / "memory.limit_in_bytes"):
                    with suppress(OSError, ValueError):  # "max" means no limit.
                        yield int((root / "sys/fs/cgroup" / name).read_text())


def get_default_worker_count(root: Path = Path("/")) -> int:
    """Return the core count that affinity and cgroup quotas allow, capped by the workers that fit in memory."""
    memory_bytes = min([psutil.virtual_memory().available, *_read_cgroup_memory_limits(root)])
    return max(min(joblib.cpu_count(), memory_bytes // _WORKER_BYTES - 1), 1)

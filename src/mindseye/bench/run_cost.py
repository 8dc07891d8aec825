"""Measure the wall time and peak memory of a mindseye command, with an empty Numba cache.

python -m mindseye.bench.run_cost train racing --out runs/racing
"""

import os
import sys
import tempfile
import time
from contextlib import suppress

import psutil

from mindseye.bench.timing import Timer

_POLL_INTERVAL_SECONDS = 0.5


def _measure_peak_memory(process: psutil.Popen) -> int:
    """Wait until `process` exits, and return the peak resident bytes of it and its descendants together."""
    peak_bytes = 0
    while process.poll() is None:
        with suppress(psutil.Error):  # A worker may exit between `children` and `memory_info`.
            processes = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in processes))
        time.sleep(_POLL_INTERVAL_SECONDS)
    return peak_bytes


def main() -> None:
    command = [sys.executable, "-m", "mindseye", *sys.argv[1:]]
    with tempfile.TemporaryDirectory() as cache_directory, Timer() as timer:
        process = psutil.Popen(command, env=os.environ | {"NUMBA_CACHE_DIR": cache_directory})
        peak_bytes = _measure_peak_memory(process)
    print(f"{timer.seconds:.0f} s, {peak_bytes / 1e9:.2f} GB over all processes")
    sys.exit(process.returncode)


if __name__ == "__main__":
    main()

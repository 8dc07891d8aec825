"""Killing an environment's subprocesses when their parent is killed. ViZDoom's would otherwise run indefinitely.

This file also runs as the watchdog process, so it imports nothing from mindseye.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_POLL_SECONDS = 0.2


class Reaper:
    """Starts watchdog processes, which kill the tracked child processes once this process has exited."""

    def __init__(self) -> None:
        self._watchdogs: list[subprocess.Popen] = []

    @contextmanager
    def track_children(self) -> Iterator[None]:
        """Track the child processes that start inside this context."""
        existing_children = set(psutil.Process().children())
        yield
        if new_children := set(psutil.Process().children()) - existing_children:
            command = [sys.executable, "-P", __file__, str(os.getpid()), *(str(child.pid) for child in new_children)]
            self._watchdogs.append(subprocess.Popen(command, start_new_session=True))

    def close(self) -> None:
        """Stop the watchdogs, without killing the tracked processes."""
        while self._watchdogs:
            with self._watchdogs.pop() as watchdog:
                watchdog.kill()


def _kill_after_parent_exit(parent_pid: int, *child_pids: int) -> None:
    # `psutil.Process` records the creation time, so it never kills a process that reuses a PID.
    children = [process for process in psutil.process_iter() if process.pid in child_pids]
    while os.getppid() == parent_pid:
        time.sleep(_POLL_SECONDS)
    for process in children:
        with suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    _kill_after_parent_exit(*map(int, sys.argv[1:]))

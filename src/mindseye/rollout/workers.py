"""Where rollouts run: single-threaded worker processes, a thread that drives a GPU, or a Dask cluster."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from threadpoolctl import threadpool_limits

from mindseye.config.compute import ComputeOptions
from mindseye.errors import MindseyeError
from mindseye.rollout.cluster import connect_to_cluster
from mindseye.rollout.devices import CPU, Devices
from mindseye.rollout.resources import get_default_worker_count
from mindseye.rollout.shard_cache import ShardCache

_MAX_WINDOWS_PROCESSES = 61
_SHUTDOWN_TIMEOUT_SECONDS = 5


class WorkerPool(NamedTuple):
    """The executors and devices of one command, from `open_worker_pool`."""

    executor: Executor
    """Runs tasks on CPU cores: this machine's, or a cluster's."""
    workers: int
    """The worker count on this machine, which always trains the networks."""
    training_device: torch.device = CPU
    rollout_device: torch.device = CPU
    cuda_executor: Executor | None = None
    """The one thread that runs rollouts on the GPU. Each process would need a CUDA context of its own."""
    share: Callable[[bytes], object] = bytes
    """Converts packed weights to a task argument that the task receives as the same bytes."""
    shard_cache: ShardCache | None = None

    @property
    def rollout_executor(self) -> Executor:
        return self.cuda_executor if self.cuda_executor and self.rollout_device != CPU else self.executor


def set_single_threaded() -> None:
    """Limit PyTorch to one thread. More stall when other processes use the cores, and change the order of sums."""
    torch.set_num_threads(1)
    # glibc returns each step's tensors to the system, and they must be faulted back in, until freeing one large
    # block has raised its thresholds. Other allocators ignore this.
    np.empty(31 * 2**20, np.uint8)


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Limit PyTorch and the BLAS libraries to one thread inside the block."""
    previous_thread_count = torch.get_num_threads()
    set_single_threaded()
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(previous_thread_count)


class _DaemonThreadExecutor(Executor):
    """Unlike `ThreadPoolExecutor`, it lets the process exit while a task is blocked inside an environment."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[tuple[Future, Callable[[], Any]] | None] = SimpleQueue()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run_tasks, daemon=True)
        self._thread.start()

    def _run_tasks(self) -> None:
        for future, function in iter(self._tasks.get, None):
            if self._is_closed:
                future.cancel()
                continue
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        future: Future = Future()
        self._tasks.put((future, partial(function, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_closed = True
        self._tasks.put(None)
        self._thread.join(_SHUTDOWN_TIMEOUT_SECONDS)


@contextmanager
def open_local_executor(worker_count: int, processes: bool) -> Iterator[Executor]:
    """Yield an executor of `worker_count` processes, which start on demand, or of one thread if not `processes`.

    An exception in the block kills the processes and their descendants. A dead worker raises `MindseyeError`.
    """
    executor: Executor
    if processes:
        process_count = min(worker_count, _MAX_WINDOWS_PROCESSES) if sys.platform == "win32" else worker_count
        executor = ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn"), _initialize_worker)
    else:
        executor = _DaemonThreadExecutor()
    try:
        yield executor
    except BaseException as error:
        # Waiting would delay Ctrl-C until the running tasks finish. `kill_workers()` would kill only the workers, and
        # `Reaper` does not cover grandchildren or the processes of environments that are still being created.
        for pid in list(getattr(executor, "_processes", None) or ()):
            _kill_process_tree(pid)
        if isinstance(error, BrokenExecutor):
            raise MindseyeError(
                "a worker process died, possibly out of memory; rerun the command to resume. In a script, call "
                "mindseye under `if __name__ == '__main__':`"
            ) from None
        raise
    finally:
        executor.shutdown(cancel_futures=True)


def _kill_process_tree(pid: int) -> None:
    """Kill `pid` and its descendants, since an environment may start child processes."""
    with suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def open_worker_pool(compute: ComputeOptions, devices: Devices) -> Iterator[WorkerPool]:
    """Yield a pool on `compute.cluster` or on local workers. Inside the block, this process uses one BLAS thread."""
    worker_count = compute.workers or get_default_worker_count()
    with limit_to_one_thread(), ExitStack() as stack:
        share: Callable[[bytes], object] = bytes
        if compute.cluster:
            executor, share = stack.enter_context(connect_to_cluster(compute.cluster))
        else:
            executor = stack.enter_context(open_local_executor(worker_count, processes=worker_count > 1))
        cuda_executor = stack.enter_context(open_local_executor(1, processes=False))
        yield WorkerPool(executor, worker_count, devices.training, devices.rollout, cuda_executor, share)


def _initialize_worker() -> None:
    set_single_threaded()
    threadpool_limits(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent process handles Ctrl-C.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        _kill_process_tree(os.getpid())

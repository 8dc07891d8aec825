"""Running shards on a Dask cluster."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor
from contextlib import contextmanager
from functools import lru_cache

from mindseye.errors import MindseyeError, import_optional
from mindseye.log import logger


def _check_import() -> None:
    """The scheduler and a worker must both import this module to run this task."""


@contextmanager
def connect_to_cluster(address: str) -> Iterator[tuple[Executor, Callable[[bytes], object]]]:
    """Yield an executor, and a function that sends bytes to each worker once.

    Raises `MindseyeError` if the scheduler at `address` is unreachable, or if its workers cannot run tasks.
    """
    distributed = import_optional("distributed", "cluster")
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:  # The last two come from missing TLS settings.
        raise MindseyeError(f"cannot connect to a Dask scheduler at {address}: {_get_last_line(error)}") from None
    # As a task's result, weights reach each worker once, and unlike scattered data they outlive a lost worker.
    broadcast_bytes = lru_cache(1)(lambda weights: client.submit(bytes, weights))
    with client:
        if not client.nthreads():
            logger.info(f"Waiting for a worker to join the Dask scheduler at {address}")
        try:
            client.submit(_check_import, pure=False).result()
        except Exception as error:
            raise MindseyeError(
                f"the cluster at {address} cannot run a task ({_get_last_line(error)}); "
                "its scheduler and workers need the same version of mindseye"
            ) from None
        try:
            yield client.get_executor(pure=False), broadcast_bytes
        except distributed.KilledWorker as error:
            raise MindseyeError(f"the cluster's workers died repeatedly: {error}") from None
        except Exception as error:
            if client.status == "running" and not isinstance(error, CancelledError):
                raise
            raise MindseyeError(
                f"lost the connection to the Dask scheduler at {address}; rerun the command to resume"
            ) from None


def _get_last_line(error: BaseException) -> str:
    return (str(error.__cause__ or error).strip().splitlines() or [type(error).__name__])[-1]

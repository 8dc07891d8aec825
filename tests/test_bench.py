"""The arithmetic of the critical-path projection, on a clock that the test advances."""

import pytest

from mindseye.bench.scaling import VirtualExecutor


@pytest.mark.parametrize(
    ("core_count", "overlapped_seconds", "expected"),
    [(1, 0, 1 + 9 + 2), (2, 0, 1 + 5 + 2), (8, 0, 1 + 4 + 2), (8, 6, 1 + 6 + 2), (1, 6, 1 + 9 + 6 + 2)],
)
def test_critical_path_schedules_tasks_between_serial_parts(core_count, overlapped_seconds, expected):
    elapsed = [100]
    executor = VirtualExecutor(core_count, True, clock=lambda: sum(elapsed))

    def run_step():
        elapsed.append(1)
        futures = [executor.submit(elapsed.append, seconds) for seconds in (4, 3, 2)]
        elapsed.append(overlapped_seconds)
        for future in futures:
            future.result()
        elapsed.append(2)

    assert executor.measure_seconds(run_step) == executor.measure_seconds(run_step) == expected


def test_thread_executor_models_gil_contention():
    elapsed = []
    executor = VirtualExecutor(100, False, clock=lambda: sum(elapsed))
    assert executor.measure_seconds(lambda: list(executor.map(elapsed.append, [10] * 50))) == pytest.approx(49 + 10)

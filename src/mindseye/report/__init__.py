"""The report: one HTML page on a run, a study or any set of runs."""

from mindseye.report.page import write_report

__all__ = ["write_report"]

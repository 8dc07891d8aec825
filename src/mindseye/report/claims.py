"""The outputs that span all environments: the verdicts on a study's claims, and the CSV file of all runs."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import stats

from mindseye.report.inputs import Comparison, Row, Run
from mindseye.report.items import ReportSection, write_csv
from mindseye.report.measures import get_decimal_places


def _compute_welch_half_width(first_sample: Sequence[float], second_sample: Sequence[float]) -> float:
    """Return the half-width of Welch's 95% confidence interval for the difference of the means.

    It is 0 if both samples are constant, as when no agent moves.
    """
    if not (np.var(first_sample) or np.var(second_sample)):  # The degrees of freedom would be 0 / 0.
        return 0.0
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # SciPy warns if one sample is constant.
        interval = stats.ttest_ind(first_sample, second_sample, equal_var=False).confidence_interval()
    return (interval.high - interval.low) / 2


def compute_verdict(higher: Sequence[float], lower: Sequence[float], decimal_places: int) -> tuple[str, str]:
    """Return the difference of the means with Welch's 95% interval, and the verdict on the claim that it is above 0."""
    if not (higher and lower):
        return "not measured", "undecided"
    difference = np.mean(higher) - np.mean(lower)
    difference_text = f"{difference:+.{decimal_places}f}"
    if min(len(higher), len(lower)) < 2:
        return difference_text, "undecided"
    half_width = _compute_welch_half_width(higher, lower)
    verdict = "held" if difference > half_width else "not held" if difference < -half_width else "undecided"
    return f"{difference_text} ± {half_width:.{decimal_places}f}", verdict


def add_claims(section: ReportSection, comparisons: Sequence[Comparison]) -> None:
    """Add the table of verdicts."""
    table = [["Claim", "Verdict", "Difference (A - B)", "Measure", "Row A", "Row B"]]
    for claim, higher_row, lower_row in comparisons:
        difference, verdict = compute_verdict(
            higher_row.get_measure_values(claim.measure),
            lower_row.get_measure_values(claim.measure),
            get_decimal_places(claim.measure),
        )
        table.append([claim.text, verdict, difference, claim.measure, higher_row.name, lower_row.name])
    caption = (
        "A claim held if Welch's 95% confidence interval over training seeds is above 0, and did not hold if it is "
        "below 0. The interval needs at least two seeds in each row."
    )
    section.add_table("claims", "Verdicts", caption, table)


def _summarize_run(run: Run) -> dict[str, float]:
    summary = {
        "validation": run.best_validation_score,
        "test episodes": run.score["episodes"],
        "deviation": run.score["std"],
        "median": run.score["median"],
        "weights": run.agent.controller.size,
        **run.measures,
    }
    for stage_name in ("vision", "search"):
        summary[f"{stage_name} seconds"] = sum(row["seconds"] for row in run.metrics if row["stage"] == stage_name)
    return {name: round(float(value), 4) for name, value in summary.items()}


def write_runs_csv(path: Path, rows: Sequence[Row]) -> None:
    """Write one record for each run. A measure that a run lacks is an empty field."""
    records = [
        {"row": row.name, "env": run.env_config.env, "seed": run.settings.seed} | _summarize_run(run)
        for row in rows
        for run in row.runs
    ]
    columns = list({name: None for record in records for name in record})
    write_csv(path, columns, (map(record.get, columns) for record in records))

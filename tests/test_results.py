"""docs/results.md matches the runs in docs/results.csv."""

import csv
from pathlib import Path

import numpy as np
from scipy import stats

from mindseye.report.claims import compute_verdict
from mindseye.report.measures import get_decimal_places
from mindseye.study.definition import THESIS_STUDY, read_study

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
STUDY = read_study(THESIS_STUDY)
PAGE = (DOCS_DIRECTORY / "results.md").read_text(encoding="utf-8")
RUNS = list(csv.DictReader((DOCS_DIRECTORY / "results.csv").read_text(encoding="utf-8").splitlines()))


def get_measure_values(row_name, measure="mean return"):
    return [float(run[measure]) for run in RUNS if run["row"] == row_name and run[measure]]


def test_csv_has_every_run_with_1000_test_episodes():
    expected = [(row.name, seed, 1000) for row, seed, _ in STUDY.list_runs(Path())]
    assert [(run["row"], int(run["seed"]), float(run["test episodes"])) for run in RUNS] == expected


def test_page_has_every_row_with_its_scores():
    for row in STUDY.rows:
        means = get_measure_values(row.name)
        interval = f" ± {stats.t.ppf(0.975, len(means) - 1) * stats.sem(means):.1f}" if len(means) > 1 else ""
        seed_means = ", ".join(f"{mean:.1f}" for mean in means)
        assert f"| {row.name} | {np.mean(means):.1f}{interval} | {seed_means} | {row.published}" in PAGE


def test_page_has_every_claim_with_its_verdict():
    for claim in STUDY.claims:
        higher_values = get_measure_values(claim.higher, claim.measure)
        lower_values = get_measure_values(claim.lower, claim.measure)
        difference, verdict = compute_verdict(higher_values, lower_values, get_decimal_places(claim.measure))
        assert f"| {claim.text} | {difference} | {verdict} |" in PAGE.replace("**", "")

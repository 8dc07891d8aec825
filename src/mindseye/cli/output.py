"""Formatting results for the terminal."""

from typing import Any

from mindseye.envs.registry import find_matching_definition


def _format_outcomes(env_name: str, means: dict[str, Any]) -> str:
    templates = find_matching_definition(env_name).outcome_formats
    return "".join(f", {template.format(means[name])}" for name, template in templates.items() if name in means)


def format_score(score: dict[str, Any]) -> str:
    """Return a summary of `score`, the result of `mindseye.evaluate`, and a line for each caveat and baseline."""
    label = "test episodes" if score["test_seeds"] else "episodes (not test seeds: training may have used them)"
    lines = [
        f"{score['env']}: {score['mean']:.1f} +- {score['ci95']:.1f} over {score['episodes']} {label}; "
        f"std {score['std']:.1f}, median {score['median']:.1f}{_format_outcomes(score['env'], score)}"
    ]
    if score.get("training_layouts"):
        lines.append("  These are new start poses in layouts that training used; --generated tests on unseen mazes.")
    if score.get("capped"):
        lines.append(f"  {score['capped']:.1%} of episodes were truncated; the environment declares no step limit.")
    lines += [
        f"  {name}: {baseline['mean']:.1f}{_format_outcomes(score['env'], baseline)}"
        for name, baseline in score.get("baselines", {}).items()
    ]
    return "\n".join(lines)


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_benchmark_results(results: dict[str, Any]) -> str:
    """Return a line for each measurement in the result of `run_benchmark_groups`, and one for each comparison."""
    lines = []
    for row in results["rates"]:
        lines.append(f"{row['work']}: {_format_number(row['ours'])} {row['unit']}")
        if row["theirs"]:
            lines.append(f"    {row['ratio']:.3g} times {row['beside']} ({_format_number(row['theirs'])})")
        elif row["beside"]:
            lines.append(f"    not installed: {row['beside']}")
    return "\n".join(lines)

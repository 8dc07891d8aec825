"""The thesis' Figures 4.1 to 4.5."""

import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from scipy.spatial.distance import cdist

from mindseye.errors import import_optional
from mindseye.report.inputs import Row
from mindseye.report.items import Plot
from mindseye.report.measures import compute_ci95

PLOT_STYLE = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
_WIDTH_INCHES = 6.0
_SMOOTHING_DIVISOR = 35  # A curve's moving average spans 1/35 of its generations, as in Figure 4.3.
_BIN_COUNT = 30
_MIN_UMAP_POINTS = 16
_MAX_UMAP_POINTS = 3000


def _create_figure(subplot_count: int, height_inches: float, **options: Any) -> tuple[Figure, Any]:
    figure = Figure((_WIDTH_INCHES, height_inches), layout="constrained")
    return figure, figure.subplots(1, subplot_count, squeeze=False, **options)[0]


def _add_legend(figure: Figure, lines: list, rows: Sequence[Row]) -> None:
    names = [textwrap.shorten(row.name, 44, placeholder=" ...") for row in rows]
    figure.legend(lines, names, loc="outside lower center", ncols=min(2, len(rows)), frameon=False)


def _plot_mean(axes: Any, x: np.ndarray, values: np.ndarray, color: str, **style: Any) -> tuple[Any, Any, Any]:
    """Plot the mean of `values` (seeds, points) with its confidence band. Return the line, mean and half-width."""
    mean = values.mean(0)
    ci95 = compute_ci95(values)
    axes.fill_between(x, mean - ci95, mean + ci95, color=color, alpha=0.15, linewidth=0)
    return axes.plot(x, mean, color=color, **style)[0], mean, ci95


def plot_learning_curves(rows: Sequence[Row]) -> Plot:
    """Plot each row's smoothed training return by generation, for the population and for its best candidate."""
    figure, subplots = _create_figure(2, 3 + 0.1 * len(rows), sharey=True)
    data = []
    lines = []
    means: list[float] = []
    for axes, (key, title) in zip(subplots, {"mean": "Population", "best": "Best candidate"}.items(), strict=True):
        for row_index, row in enumerate(rows):
            generation_count = min(len(run.search_metrics) for run in row.runs)
            window = np.ones(max(generation_count // _SMOOTHING_DIVISOR, 1))
            curves = [[metrics[key] for metrics in run.search_metrics[:generation_count]] for run in row.runs]
            values = np.array([np.convolve(curve, window / len(window), "valid") for curve in curves])
            generations = np.arange(len(window), generation_count + 1)
            line, mean, ci95 = _plot_mean(axes, generations, values, f"C{row_index}")
            lines.append(line)
            means.extend(mean)
            data += [(row.name, key, *point) for point in zip(generations, mean, ci95, strict=True)]
        axes.set(title=title, xlabel="Generation")
    margin = 0.15 * np.ptp(means) + 1e-6  # The limits ignore the bands, which can be very wide with two seeds.
    subplots[0].set(ylabel="Training return", ylim=(min(means) - margin, max(means) + margin))
    _add_legend(figure, lines[: len(rows)], rows)
    return Plot(figure, ("row", "curve", "generation", "mean", "ci95"), data)


def plot_return_distributions(rows: Sequence[Row]) -> Plot:
    """Plot a histogram of each row's test returns."""
    figure, (axes,) = _create_figure(1, 3 + 0.1 * len(rows))
    returns = np.concatenate([run.score["returns"] for row in rows for run in row.runs])
    edges = np.histogram_bin_edges(returns, _BIN_COUNT)
    centers = (edges[1:] + edges[:-1]) / 2
    data = []
    lines = []
    for row_index, row in enumerate(rows):
        fractions = np.array([np.histogram(run.score["returns"], edges)[0] / run.score["episodes"] for run in row.runs])
        line, mean, ci95 = _plot_mean(axes, centers, fractions, f"C{row_index}", marker=".")
        lines.append(line)
        data += [(row.name, *point) for point in zip(edges[:-1], edges[1:], mean, ci95, strict=True)]
    axes.set(xlabel="Return", ylabel="Fraction of test episodes", ylim=(0, 1.2 * max(point[3] for point in data)))
    _add_legend(figure, lines, rows)
    return Plot(figure, ("row", "from", "to", "share", "ci95"), data)


def plot_dream_returns(rows: Sequence[Row]) -> Plot:
    """Plot the population's real return against its dream return, for each generation that has real episodes."""
    figure, (axes,) = _create_figure(1, 3 + 0.1 * len(rows))
    data = []
    lines = []
    for row_index, row in enumerate(rows):
        points = [
            (row.name, run.settings.seed, metrics["step"], metrics["mean"], metrics["real_mean"])
            for run in row.runs
            for metrics in run.search_metrics
            if "real_mean" in metrics
        ]
        *_, dream_returns, real_returns = zip(*points, strict=True)
        lines += axes.plot(dream_returns, real_returns, "o", color=f"C{row_index}", markersize=4, alpha=0.7)
        data += points
    axes.set(xlabel="Return in the dream", ylabel="Return in the environment")
    _add_legend(figure, lines, rows)
    return Plot(figure, ("row", "seed", "generation", "dream", "real"), data)


def plot_action_densities(actions_by_model: dict[str, np.ndarray], axis_labels: tuple[str, str]) -> Plot:
    """Plot a 2D histogram of each model's actions, which are (decisions, 2) in [-1, 1]."""
    figure, subplots = _create_figure(len(actions_by_model), 3.0, sharey=True)
    edges = np.linspace(-1, 1, _BIN_COUNT)
    centers = (edges[1:] + edges[:-1]) / 2
    data = []
    for axes, (name, actions) in zip(subplots, actions_by_model.items(), strict=True):
        fractions = np.histogramdd(actions.clip(-1, 1), (edges, edges))[0] / len(actions)
        image = axes.imshow(fractions.T, origin="lower", extent=(-1, 1, -1, 1), norm=PowerNorm(0.5), cmap="magma_r")
        figure.colorbar(image, shrink=0.6, label="Fraction of decisions")
        axes.set(title=name, xlabel=axis_labels[0])
        data += [(name, centers[x], centers[y], fraction) for (x, y), fraction in np.ndenumerate(fractions)]
    subplots[0].set(ylabel=axis_labels[1])
    return Plot(figure, ("model", "first_action", "second_action", "share"), data)


def _compute_umap(latents: np.ndarray) -> np.ndarray:
    """Return the (decisions, 2) embedding of one episode's latents, or no rows if the episode is too short.

    Only the first `_MAX_UMAP_POINTS` decisions are used, since the distances take quadratic memory.
    """
    latents = latents[:_MAX_UMAP_POINTS]
    if len(latents) < _MIN_UMAP_POINTS:
        return np.empty((0, 2))
    with warnings.catch_warnings(action="ignore"):
        umap = import_optional("umap", "umap")
        return umap.UMAP(metric="precomputed", random_state=0).fit_transform(cdist(latents, latents))


def compute_umaps(latents_by_model: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Embed one episode of each model. This is one task, since a process spends most of UMAP's time compiling it."""
    return {name: _compute_umap(latents) for name, latents in latents_by_model.items()}


def plot_umaps(embeddings: dict[str, np.ndarray]) -> Plot:
    """Plot the result of `compute_umaps`."""
    figure, subplots = _create_figure(len(embeddings), 3.0)
    data = []
    for axes, (name, points) in zip(subplots, embeddings.items(), strict=True):
        axes.set(title=name, xticks=[], yticks=[], box_aspect=1)
        if len(points):
            scatter = axes.scatter(*points.T, c=np.arange(len(points)), s=8, cmap="plasma")
            figure.colorbar(scatter, shrink=0.6, label="Decision")
            data += [(name, decision, x, y) for decision, (x, y) in enumerate(points)]
    return Plot(figure, ("model", "decision", "x", "y"), data)

"""The tables, plots and videos of one environment's section of the report."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, Future
from functools import partial

import numpy as np

from mindseye.envs.batched_env import ViewSampler
from mindseye.envs.registry import get_definition
from mindseye.errors import MindseyeError
from mindseye.report import measures, plots, videos
from mindseye.report.inputs import Row, Run
from mindseye.report.items import ReportSection, encode_image_url
from mindseye.report.panels import compose_panels
from mindseye.rollout.results import RolloutResult
from mindseye.study.definition import MEASURES

_ROWS_PER_PLOT = 8
_MIN_FPS = 15  # An episode with fewer decisions per second is shown faster than real time.


def _format_mean(values: Iterable[float], decimal_places: int) -> str:
    """Format the mean of the `values` that are not NaN, with its confidence interval if there are several."""
    valid_values = np.array([value for value in values if not np.isnan(value)])
    if not len(valid_values):
        return "none"
    ci95 = measures.compute_ci95(valid_values)
    return f"{valid_values.mean():.{decimal_places}f}" + ("" if np.isnan(ci95) else f" ± {ci95:.{decimal_places}f}")


def add_scores(section: ReportSection, rows: Sequence[Row]) -> None:
    """Add a score table and plots for each group of `rows`. These read stored files only, and run no episodes."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.group].append(row)
    for group_number, (group_name, group) in enumerate(groups.items(), 1):
        caption = (
            "On test episodes. ± is a 95% confidence interval over training seeds; the standard deviation (SD) is over "
            "episodes."
        )
        section.add_table(f"scores-{group_number}", group_name or "Scores", caption, _build_score_table(group))
        for plot_number, start in enumerate(range(0, len(group), _ROWS_PER_PLOT), 1):
            _add_score_plots(section, group[start : start + _ROWS_PER_PLOT], f"{group_number}-{plot_number}")


def _build_score_table(rows: Sequence[Row]) -> list[list[str]]:
    table = [["Row", "Mean return", "By seed", "SD", "Episodes", "Controller weights", "Published"]]
    for row in rows:
        first_run = row.runs[0]
        mean_return = _format_mean((run.score["mean"] for run in row.runs), 1)
        seed_returns = ", ".join(f"{run.settings.seed}: {run.score['mean']:.1f}" for run in row.runs)
        std = np.mean([run.score["std"] for run in row.runs])
        counts = str(first_run.score["episodes"]), str(first_run.agent.controller.size)
        table.append([row.name, mean_return, seed_returns, f"{std:.1f}", *counts, row.published])
    score = rows[0].runs[0].score
    for name, baseline in score["baselines"].items():
        table.append([f"Baseline: {name}", f"{baseline['mean']:.1f}", "", "", str(score["episodes"]), "", ""])
    return table if any(row.published for row in rows) else [cells[:-1] for cells in table]


def _add_score_plots(section: ReportSection, rows: Sequence[Row], suffix: str) -> None:
    caption = "Bands are 95% confidence intervals over seeds, for rows with several seeds."
    section.add_plot(f"learning-{suffix}", "Learning curves", caption, plots.plot_learning_curves(rows))
    section.add_plot(f"rewards-{suffix}", "Return distributions", caption, plots.plot_return_distributions(rows))
    if dream_rows := [row for row in rows if row.runs[0].settings.dream]:
        title = "Real return against dream return"
        caption = (
            "One point for each generation with real episodes: the same candidates' mean return in the dream and in "
            "the environment."
        )
        section.add_plot(f"dream-{suffix}", title, caption, plots.plot_dream_returns(dream_rows))


def add_behavior(section: ReportSection, rows: Sequence[Row]) -> None:
    """Add the table of the measures that `measures.measure_rows` computed."""
    names = [name for name in MEASURES[1:] if any(name in row.runs[0].measures for row in rows)]
    table = [["Row", *(name.capitalize() for name in names)]]
    for row in rows:
        cells = [_format_mean(row.get_measure_values(name), measures.get_decimal_places(name)) for name in names]
        table.append([row.name, *cells])
    caption = (
        f"Over {measures.EPISODE_COUNT} test episodes. Jitter is the mean absolute change in steering between "
        "decisions and strength is the mean absolute steering, where 1 is the maximum. A wall contact is a decision "
        "with a nonzero action that ends against a wall. A change in the latent vector z is relative to the RMS "
        "distance between two random latents; a shift (translation) or a turn (rotation) is a third of the standard "
        "deviation of a scene's poses. The drawing error is the GQN's prediction error on a novel view, relative to "
        "that of the mean of the context views."
    )
    section.add_table("behaviour", "Behavior and latents", caption, table)


def add_prediction_errors(section: ReportSection, examples: Sequence[measures.Example], executor: Executor) -> None:
    """Train the probes on `executor`, and add their table as a deferred item."""
    futures = {
        row.name: [
            [executor.submit(measures.compute_probe_error, result.trajectories, probe_name) for result in results]
            for probe_name in measures.PROBES
        ]
        for row, results in examples
    }
    section.defer_items(partial(_add_prediction_table, section, futures))


def _add_prediction_table(section: ReportSection, futures: dict[str, list[list[Future[float]]]]) -> None:
    table = [["Row", *measures.PROBES]]
    for row_name, probes in futures.items():
        cells = [_format_mean((future.result() for future in seed_futures), 2) for seed_futures in probes]
        table.append([row_name, *cells])
    caption = (
        "Each column trains a new, small memory (RNN) on the row's latents, and gives its squared error on held-out "
        "episodes relative to that of repeating the last z. Ha's memory reads the current action and has a one-layer "
        "head; the others read the previous action and have three layers."
    )
    section.add_table("prediction", "Prediction error by horizon (delta)", caption, table)


def add_examples(section: ReportSection, examples: Sequence[measures.Example], executor: Executor) -> None:
    """Add the plots and videos of each example's first run. UMAP runs on `executor`."""
    runs = [row.runs[0] for row, _ in examples]
    names = "; ".join(f"{row.runs[0].vision_name}: {row.name}, seed {row.runs[0].settings.seed}" for row, _ in examples)
    section.add_item("note", "Example runs", f"The plots and videos below are from {names}.")
    recordings = [videos.record_test_episode(run) for run in runs]
    actions = {row.runs[0].vision_name: _project_actions(row.runs[0], results[0]) for row, results in examples}
    axis_labels = get_definition(runs[0].env_config.env).report_labels.action_names
    section.add_plot("actions", "Action densities", "", plots.plot_action_densities(actions, axis_labels))
    latents = {run.vision_name: recording.trajectory.latents for run, recording in zip(runs, recordings, strict=True)}
    section.defer_items(partial(_add_umap, section, executor.submit(plots.compute_umaps, latents)))
    _add_view_items(section, runs)
    _add_episode_videos(section, runs, recordings)


def _add_umap(section: ReportSection, embeddings: Future[dict[str, np.ndarray]]) -> None:
    title = "UMAP of z over an episode"
    try:
        section.add_plot("umap", title, "", plots.plot_umaps(embeddings.result()))
    except MindseyeError as error:
        section.add_item("note", title, f"Omitted: {error}")


def _project_actions(run: Run, result: RolloutResult) -> np.ndarray:
    actions = np.concatenate([trajectory.actions for trajectory in result.trajectories])
    return get_definition(run.env_config.env).project_actions(run.agent.interface, actions)


def _add_view_items(section: ReportSection, runs: list[Run]) -> None:
    if not isinstance(runs[0].env, ViewSampler):
        return
    caption = "The camera translates sideways, then forward and backward, then rotates."
    if (run := runs[-1]).vision_name == "GQN":
        _add_camera_control(section, run)
        frames = compose_panels(videos.build_query_panels(run))
        section.add_video("query", "Novel views from a moving query pose", caption, frames, videos.SWEEP_FPS)
    frames = compose_panels(*map(videos.build_sweep_panels, runs))
    section.add_video("encoding", "z under translation and rotation", caption, frames, videos.SWEEP_FPS)


def _add_camera_control(section: ReportSection, run: Run) -> None:
    context_image, true_frames, predicted_frames = videos.predict_views(run, videos.compute_slider_offsets())
    column_count = list(videos.SLIDER_STEP_COUNTS.values())[-1]
    views = {"Ground truth": true_frames, "GQN prediction": predicted_frames}
    content = {
        "context_url": encode_image_url(context_image),
        "sheet_urls": {
            label: encode_image_url(videos.build_sprite_sheet(frames, column_count)) for label, frames in views.items()
        },
        "step_counts": videos.SLIDER_STEP_COUNTS,
        "column_count": column_count,
        "row_count": len(true_frames) // column_count,
    }
    caption = "The GQN's only inputs are the context views and the query pose."
    section.add_item("control", "Move the GQN's query camera", caption, content)


def _add_episode_videos(section: ReportSection, runs: list[Run], recordings: list[videos.Recording]) -> None:
    pairs = list(zip(runs, recordings, strict=True))
    fps = max(recordings[0].fps, _MIN_FPS)
    caption = "The first test episode, with one frame for each decision."
    previews = {run.vision_name: recording.previews for run, recording in pairs}
    frames = compose_panels(previews, height=len(recordings[0].previews[0]))
    section.add_video("play", f"Test episode: {' and '.join(previews)}", caption, frames, fps)
    frames = compose_panels(*(videos.build_episode_panels(run, recording) for run, recording in pairs))
    section.add_video("reconstruction", "Observation, reconstruction and z", caption, frames, fps)
    if memory_panels := [videos.build_memory_panels(run, recording) for run, recording in pairs if run.agent.memory]:
        prediction_panels, hidden_state_panels = zip(*memory_panels, strict=True)
        section.add_video("future", "The memory's predictions", caption, compose_panels(*prediction_panels), fps)
        caption += " Black is -0.5 and red is 0.5."
        section.add_video("hidden", "The memory's hidden state", caption, compose_panels(*hidden_state_panels), fps)

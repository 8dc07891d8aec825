"""Quantitative measures of the thesis' qualitative findings, and confidence intervals over seeds."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import stats

from mindseye.config.seeds import FIRST_TEST_SEED
from mindseye.config.settings import FRAME_SIZE, Settings
from mindseye.envs.batched_env import ViewSampler
from mindseye.envs.definition import EnvDefinition
from mindseye.envs.registry import get_definition
from mindseye.models.agent import Agent
from mindseye.models.gqn import GQN
from mindseye.models.memory import Memory
from mindseye.models.seeding import build_seeded_module
from mindseye.report.inputs import Row, Run, select_example_rows
from mindseye.rollout.evaluation import submit_episodes
from mindseye.rollout.results import RolloutResult, Trajectory
from mindseye.rollout.runner import gather_results
from mindseye.rollout.workers import WorkerPool
from mindseye.training.memory_trainer import MemoryTrainer, compute_prediction_errors

EPISODE_COUNT = 32
PROBES: dict[str, dict[str, Any]] = {
    "1 ahead, Ha's memory": {"delta": 1, "memory_action": "current", "memory_layers": 1},
    **{f"{delta} ahead": {"delta": delta} for delta in (1, 2, 4, 8)},
}
_PERTURBATION_SIZE = 1 / 3  # In standard deviations of a scene's poses.
_PERTURBATIONS = _PERTURBATION_SIZE * np.array([(0, 0, 0), (1, 0, 0), (0, 0, 1)])
_SCENE_COUNT = 96
_PROBE_SETTINGS = Settings(
    memory_generations=1, memory_updates=150, memory_batch=6, reward_weight=0, replay_episodes=10**5
)


def compute_ci95(values: np.ndarray) -> np.ndarray:
    """Return the half-width of Student's 95% confidence interval for the mean over axis 0, or NaN for one sample."""
    if len(values) < 2:
        return np.full(values.shape[1:], np.nan)
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def get_decimal_places(measure: str) -> int:
    """Return the number of decimal places to show for one of `MEASURES`."""
    return 3 if measure.startswith(("z", "steering", "drawing")) else 1


def measure_behavior(agent: Agent, definition: EnvDefinition, result: RolloutResult) -> dict[str, float]:
    """Return the measures of `agent`'s recorded episodes that apply in the environment `definition`."""
    measures = {"z between decisions": compute_latent_step(result.trajectories)}
    if definition.report_labels.has_steering:
        steering = [agent.interface.to_env_actions(trajectory.actions)[:, 0] for trajectory in result.trajectories]
        changes = np.concatenate([np.abs(np.diff(values)) for values in steering])
        max_steering = agent.interface.action_high[0]
        measures["steering jitter"] = changes.mean() / max_steering
        measures["steering strength"] = np.abs(np.concatenate(steering)).mean() / max_steering
    return measures | definition.compute_measures(result.outcomes)


def compute_latent_step(trajectories: list[Trajectory]) -> float:
    """Return the RMS change of z per decision, relative to the RMS distance between two random latents.

    It is 1 for independent samples, and near 0 for a smooth path.
    """
    steps = np.concatenate([np.diff(trajectory.latents, axis=0) for trajectory in trajectories])
    mean_squared_distance = 2 * np.concatenate([trajectory.latents for trajectory in trajectories]).var(0).sum()
    return np.sqrt((steps**2).sum(1).mean() / mean_squared_distance) if mean_squared_distance else np.nan


def compute_view_error(gqn: GQN, view_sampler: ViewSampler, context_views: int) -> float:
    """Return the GQN's error on novel views, relative to that of the mean of its `context_views` context views."""
    views = view_sampler.sample_views(
        np.random.default_rng(FIRST_TEST_SEED), _SCENE_COUNT, context_views + 1, FRAME_SIZE
    )
    frames, poses = map(torch.from_numpy, views)
    context = frames[:, :-1]
    target = frames[:, -1].float()
    return ((gqn.imagine(context, poses) - target).norm() / (context.float().mean(1) - target).norm()).item()


def compute_latent_sensitivity(agent: Agent, view_sampler: ViewSampler) -> dict[str, float]:
    """Return the RMS change of z under a small translation and rotation, relative to that between two scenes."""
    rng = np.random.default_rng(FIRST_TEST_SEED)
    frames = view_sampler.sample_views(
        rng, _SCENE_COUNT, len(_PERTURBATIONS), agent.interface.frame_size, _PERTURBATIONS
    ).frames
    latents = agent.encode_frames(frames.reshape(-1, *frames.shape[2:]))
    original, translated, rotated = latents.view(_SCENE_COUNT, len(_PERTURBATIONS), -1).unbind(1)
    mean_squared_distance = 2 * original.var(0).sum()
    changes = {"z under a shift": translated - original, "z under a turn": rotated - original}
    return {name: ((change**2).sum(1).mean() / mean_squared_distance).sqrt().item() for name, change in changes.items()}


class Example(NamedTuple):
    """A row that the report shows in detail."""

    row: Row
    results: list[RolloutResult]
    """The recorded episodes of each of its runs."""


def _measure_views(run: Run) -> dict[str, float]:
    if not isinstance(run.env, ViewSampler):
        return {}
    measures = compute_latent_sensitivity(run.agent, run.env)
    if isinstance(run.vision, GQN):
        measures["drawing error"] = compute_view_error(run.vision, run.env, run.settings.context_views)
    return measures


def measure_rows(rows: Sequence[Row], pool: WorkerPool) -> list[Example]:
    """Run each run's episodes and set its `measures`. Only the examples' episodes are kept."""
    examples = {id(row): Example(row, []) for row in select_example_rows(rows)}
    seeds = FIRST_TEST_SEED + np.arange(EPISODE_COUNT)
    runs = [(row, run) for row in rows for run in row.runs]
    for batch in batched(runs, pool.workers, strict=False):  # Bounds the trajectories that are held at once.
        futures = [submit_episodes(run.agent, run.env_config, seeds, pool, record=True) for _, run in batch]
        for (row, run), shard_futures in zip(batch, futures, strict=True):
            view_measures = _measure_views(run)
            result = gather_results(shard_futures)
            run.measures = (
                {"mean return": run.score["mean"]}
                | measure_behavior(run.agent, get_definition(run.env_config.env), result)
                | view_measures
            )
            if id(row) in examples:
                examples[id(row)].results.append(result)
    return list(examples.values())


def compute_probe_error(trajectories: list[Trajectory], probe_name: str) -> float:
    """Train a small memory, and return its squared error on held-out episodes over that of repeating the last z."""
    held_out_count = max(len(trajectories) // 4, 1)
    scale = np.concatenate([trajectory.latents for trajectory in trajectories]).std() + 1e-9
    trajectories = [trajectory._replace(latents=trajectory.latents / scale) for trajectory in trajectories]
    settings = replace(_PROBE_SETTINGS, latents=trajectories[0].latents.shape[1], **PROBES[probe_name])
    memory = build_seeded_module(lambda: Memory(settings, trajectories[0].actions.shape[1]), np.random.default_rng(0))
    trainer = MemoryTrainer(settings, memory)
    trainer.add_trajectories(trajectories[held_out_count:])
    trainer.train_generation(0)
    errors = compute_prediction_errors(memory, trajectories[:held_out_count], settings.delta)
    return errors["memory_error"] / errors["repeat_error"] if errors["repeat_error"] else np.nan

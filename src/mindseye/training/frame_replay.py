"""A bounded replay buffer of episode frames, from which the vision model trains without a teleporting camera."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from mindseye.config.seeds import Stream, create_rng, sample_training_seeds
from mindseye.config.settings import Settings
from mindseye.envs.agent_interface import AgentInterface
from mindseye.envs.batched_env import BatchedEnv, Views, ViewSampler
from mindseye.errors import MindseyeError
from mindseye.progress import show_progress

_STICKY_ACTION_PROBABILITY = 0.8  # Per decision. Independent random actions cancel out, so they explore little.
_ROWS_PER_PROGRESS_UPDATE = 100


class FrameDataset(NamedTuple):
    """One row for each decision, ordered by episode and then by time."""

    frames: np.ndarray
    """uint8 (rows, frame_size, frame_size, 3)"""
    poses: np.ndarray
    """(rows, 3); NaN if the environment reports no pose."""
    actions: np.ndarray
    """(rows, environment actions)"""
    episode_ids: np.ndarray
    """(rows,), in ascending order."""

    @classmethod
    def allocate(cls, row_count: int, interface: AgentInterface) -> Self:
        return cls(
            np.empty((row_count, interface.frame_size, interface.frame_size, 3), np.uint8),
            np.zeros((row_count, 3)),
            np.zeros((row_count, len(interface.action_low))),
            np.zeros(row_count, int),
        )


def check_poses(poses: np.ndarray, settings: Settings) -> None:
    """Raise `MindseyeError` if training with `settings` reads reported poses and any of `poses` is not finite."""
    reads_poses = settings.vision == "gqn" and (settings.poses != "estimated" or settings.pose_lessons)
    if reads_poses and not np.isfinite(poses).all():
        raise MindseyeError(
            "info['pose'] is missing or not finite; a GQN expects (x, y, yaw in degrees) at reset and at each step. "
            "Otherwise use --poses estimated --pose-lessons 0, or --vision vae"
        )


def _iterate_with_progress(row_count: int) -> Iterator[int]:
    """Yield `range(row_count)`, and show progress if there is more than one update's worth of rows."""
    if row_count <= _ROWS_PER_PROGRESS_UPDATE:
        yield from range(row_count)
        return
    with show_progress("frames", 0, row_count) as report_progress:
        for start in range(0, row_count, _ROWS_PER_PROGRESS_UPDATE):
            stop = min(start + _ROWS_PER_PROGRESS_UPDATE, row_count)
            yield from range(start, stop)
            report_progress(stop, f"{stop}/{row_count} from random actions")


def collect_random_frames(env: BatchedEnv, interface: AgentInterface, settings: Settings) -> FrameDataset:
    """Return `settings.replay_frames` rows from episodes of random sticky actions."""
    rng = create_rng(settings.seed, Stream.REPLAY)
    env_indices = np.zeros(1, int)
    dataset = FrameDataset.allocate(settings.replay_frames, interface)
    episode_id = 0
    steps_without_reward = 0
    needs_reset = True
    actions = np.zeros((1, interface.action_size))
    for row_index in _iterate_with_progress(settings.replay_frames):
        if needs_reset:
            env.reset(sample_training_seeds(rng, 1))
            episode_id += 1
            steps_without_reward = 0
        if needs_reset or rng.random() > _STICKY_ACTION_PROBABILITY:
            actions = interface.to_env_actions(rng.uniform(-1, 1, (1, interface.action_size)))
        dataset.frames[row_index] = env.render_frames(env_indices, interface.frame_size)[0]
        dataset.poses[row_index] = env.get_poses(env_indices)[0]
        dataset.actions[row_index] = actions[0]
        dataset.episode_ids[row_index] = episode_id
        step_result = env.step(env_indices, actions, settings.repeat)
        steps_without_reward = 0 if step_result.rewards[0] > 0 else steps_without_reward + 1
        needs_reset = step_result.done[0] or steps_without_reward == settings.patience > 0
    return dataset


class FrameReplayBuffer:
    """A `ViewSampler` over `dataset`, which was collected in `env`.

    Positions are divided by `pose_scale`, in place. If it is None, it is measured from `dataset`.
    """

    def __init__(
        self,
        dataset: FrameDataset,
        env: BatchedEnv,
        interface: AgentInterface,
        settings: Settings,
        pose_scale: float | None = None,
    ) -> None:
        self.frames, self.poses, actions, self._episode_ids = dataset
        self._view_span = settings.view_span
        check_poses(self.poses, settings)
        extreme_actions = interface.to_env_actions(np.outer([-1.0, 1.0], np.ones(interface.action_size)))
        action_scales = np.abs(extreme_actions).max(0)
        increments = np.column_stack([actions / np.where(action_scales, action_scales, 1), np.ones(len(actions))])
        self.cumulative_actions = increments.cumsum(0) - increments
        """(rows, environment actions + 1): the sum of the normalized actions before each row, then the row's index.

        The difference of two rows summarizes the actions and the time between those views.
        """
        if pose_scale is None and not isinstance(env, ViewSampler):  # A `ViewSampler`'s poses are already scaled.
            row_pairs = self.sample_scene_indices(create_rng(settings.seed, Stream.REPLAY, 0, 1), len(actions), 2)
            pose_scale = float(np.diff(self.poses[row_pairs, :2], axis=1).std())
        self.pose_scale = pose_scale or 1.0
        self.poses[:, :2] /= self.pose_scale

    def sample_scene_indices(self, rng: np.random.Generator, scene_count: int, view_count: int) -> np.ndarray:
        """Return row indices (scene_count, view_count). A scene's are within `view_span` of a row, in its episode."""
        centers = rng.integers(len(self.frames), size=(scene_count, 1))
        episode_starts = np.searchsorted(self._episode_ids, self._episode_ids[centers], "left")
        episode_stops = np.searchsorted(self._episode_ids, self._episode_ids[centers], "right")
        offsets = rng.integers(-self._view_span, self._view_span + 1, (scene_count, view_count))
        return (centers + offsets).clip(episode_starts, episode_stops - 1)

    def sample_views(
        self,
        rng: np.random.Generator,
        scene_count: int,
        view_count: int,
        size: int,
        view_offsets: np.ndarray | None = None,
    ) -> Views:
        """The frames are already rendered, so `size` and `view_offsets` are ignored."""
        row_indices = self.sample_scene_indices(rng, scene_count, view_count)
        return Views(self.frames[row_indices], self.poses[row_indices])

"""A vision stage without a teleporting camera: it trains in rounds, each on frames from the search's candidates."""

import copy
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from mindseye.config.seeds import Stream, create_rng, sample_training_seeds
from mindseye.config.settings import Settings
from mindseye.envs.batched_env import BatchedEnv, StepResult
from mindseye.models.agent import Agent
from mindseye.models.gqn import compute_relative_poses
from mindseye.models.pose_estimator import PoseEstimator
from mindseye.models.seeding import build_seeded_module
from mindseye.rollout.encoded_env import EncodedEnv
from mindseye.rollout.loop import run_rollout
from mindseye.storage.agent_file import get_weight_arrays, load_weight_arrays
from mindseye.storage.files import Tree
from mindseye.training.frame_replay import FrameDataset, FrameReplayBuffer, collect_random_frames
from mindseye.training.vision_stage import BaseVisionStage

_CALIBRATION_SCENE_COUNT = 4096  # For whitening and aligning the latents, and for measuring the pose errors.
_POSE_ERROR_BATCH_SIZE = 128
_POSE_LOSS_WEIGHTS = torch.tensor([1.0, 1.0, 5.0])  # Views differ by about 1 in x and y, and by 0.2 in yaw.


class _FrameCollectingEnv(EncodedEnv):
    """Records each decision. It renders at the decoder's frame size, which a compiled agent does not accept."""

    def __init__(self, env: BatchedEnv, agent: Agent) -> None:
        super().__init__(env, agent)
        self.records: list[FrameDataset] = []
        """One for each step, with environment indices as its `episode_ids`."""
        self._frame_batches: list[np.ndarray] = []

    def render_frames(self, env_indices: np.ndarray) -> np.ndarray:
        self._frame_batches.append(self.batched_env.render_frames(env_indices, self._agent.interface.frame_size))
        return self._frame_batches[-1]

    def apply_actions(self, env_indices: np.ndarray, env_actions: np.ndarray) -> StepResult:
        frames = np.concatenate(self._frame_batches)
        self.records.append(FrameDataset(frames, self.batched_env.get_poses(env_indices), env_actions, env_indices))
        self._frame_batches = []
        return super().apply_actions(env_indices, env_actions)


def collect_agent_frames(
    env: BatchedEnv, agent: Agent, controllers: np.ndarray, settings: Settings, round_index: int
) -> FrameDataset:
    """Return `settings.replay_frames` rows from episodes of `agent`, each with a random row of `controllers`."""
    rng = create_rng(settings.seed, Stream.REPLAY, round_index)
    dataset = FrameDataset.allocate(settings.replay_frames, agent.interface)
    row_count = 0
    agent = copy.deepcopy(agent).cpu()
    while remaining_count := settings.replay_frames - row_count:
        collecting_env = _FrameCollectingEnv(env, agent)
        episode_count = min(-(-remaining_count // collecting_env.max_decisions), env.batch_size)
        episode_controllers = rng.choice(controllers, episode_count)
        seeds = sample_training_seeds(rng, episode_count)
        run_rollout(agent, collecting_env, episode_controllers, seeds, settings.patience)
        new_rows = FrameDataset(*map(np.concatenate, zip(*collecting_env.records, strict=True)))
        new_rows = new_rows._replace(episode_ids=new_rows.episode_ids + row_count)
        order = np.argsort(new_rows.episode_ids, kind="stable")[:remaining_count]
        for column, new_column in zip(dataset, new_rows, strict=True):
            column[row_count : row_count + len(order)] = new_column[order]
        row_count += len(order)
    return dataset


def compute_relative_motion(poses: Tensor) -> Tensor:
    """Transform `poses` (scenes, views, 3) to the coordinate frame of each scene's first view."""
    x, y, sin, cos = compute_relative_poses(poses, 1).unbind(-1)
    return torch.stack([x, y, sin.atan2(cos)], -1)


class OnlineVisionStage(BaseVisionStage):
    """Trains in `vision_rounds` rounds, and copies the encoder to `agent` after each.

    The first round's frames come from random actions, and each later round's from `get_controllers()`.
    """

    _replay_buffer: FrameReplayBuffer

    def __init__(
        self,
        settings: Settings,
        env: BatchedEnv,
        thread_pool: Executor,
        agent: Agent,
        get_controllers: Callable[[], np.ndarray],
    ) -> None:
        device = agent.weights.device
        self._pose_estimator: PoseEstimator | None = None
        if settings.poses == "estimated":
            action_count = len(agent.interface.action_low)
            rng = create_rng(settings.seed, Stream.POSE_ESTIMATOR_INIT)
            self._pose_estimator = build_seeded_module(lambda: PoseEstimator(action_count), rng).to(device)
        super().__init__(settings, thread_pool, device, agent.vision_model, self._pose_estimator)
        self._env = env
        self._agent = agent
        self._get_controllers = get_controllers
        self._collected_round_index = -1
        self._pose_scale: float | None = None
        """Measured in the first round, so that poses have the same unit in every round."""
        round_count = settings.vision_rounds
        self.round_end_steps = [self.total_steps * (index + 1) // round_count for index in range(round_count)]

    def _get_round_index(self) -> int:
        return sum(end_step <= self.completed_steps for end_step in self.round_end_steps)

    def prepare_round(self) -> None:
        if self._collected_round_index != (round_index := self._get_round_index()):
            self._refill_replay_buffer(round_index)

    def run_iteration(self) -> dict[str, float]:
        self.prepare_round()
        round_index = self._get_round_index()
        metrics = self._train_one_log_row(self.round_end_steps[round_index])
        if self.completed_steps == self.round_end_steps[round_index]:
            rng = create_rng(self._settings.seed, Stream.WHITENING, round_index)
            row_indices = self._replay_buffer.sample_scene_indices(rng, _CALIBRATION_SCENE_COUNT, 2)
            frames = torch.from_numpy(self._replay_buffer.frames[row_indices[:, 0]])
            metrics |= self._sync_agent_encoder(frames, is_first_round=not round_index)
            metrics |= self._compute_pose_errors(row_indices)
            metrics |= self._run_diagnostics()
        return metrics

    def _refill_replay_buffer(self, round_index: int) -> None:
        with suppress(AttributeError):
            del self._replay_buffer  # Two buffers at once would double the run's peak memory.
        settings = self._settings
        if round_index:
            dataset = collect_agent_frames(self._env, self._agent, self._get_controllers(), settings, round_index)
        else:
            dataset = collect_random_frames(self._env, self._agent.interface, settings)
        self._replay_buffer = FrameReplayBuffer(dataset, self._env, self._agent.interface, settings, self._pose_scale)
        self._pose_scale = self._replay_buffer.pose_scale
        self._collected_round_index = round_index

    def _get_frames(self, row_indices: np.ndarray) -> Tensor:
        return torch.from_numpy(self._replay_buffer.frames[row_indices]).to(self._device)

    def _sample_frames(self, rng: np.random.Generator, frame_count: int) -> Tensor:
        return self._get_frames(self._replay_buffer.sample_scene_indices(rng, frame_count, 1)[:, 0])

    def _estimate_poses(self, frames: Tensor, row_indices: np.ndarray) -> Tensor:
        assert self._pose_estimator
        cumulative_actions = self._replay_buffer.cumulative_actions
        action_sums = cumulative_actions[row_indices] - cumulative_actions[row_indices[:, :1]]
        return self._pose_estimator(frames, torch.from_numpy(action_sums).float().to(self._device))

    def _get_reported_poses(self, row_indices: np.ndarray) -> Tensor:
        return compute_relative_motion(torch.from_numpy(self._replay_buffer.poses[row_indices]).to(self._device))

    def _sample_batch(
        self, rng: np.random.Generator, scene_count: int, step: int
    ) -> tuple[Tensor, Tensor, Tensor | float]:
        row_indices = self._replay_buffer.sample_scene_indices(rng, scene_count, self._sample_view_count(step))
        frames = self._get_frames(row_indices)
        if not self._pose_estimator:
            return frames, self._get_reported_poses(row_indices), 0.0
        supervised_steps = self._settings.pose_lessons * self.total_steps
        # With no supervised steps, the estimator trains on the GQN's loss instead.
        with torch.set_grad_enabled(step < supervised_steps or not supervised_steps):
            poses = self._estimate_poses(frames, row_indices)
        if step < supervised_steps:
            pose_loss = (_POSE_LOSS_WEIGHTS.to(poses) * (poses - self._get_reported_poses(row_indices)).abs()).sum()
            return frames, poses.detach(), pose_loss
        return frames, poses, 0.0

    @torch.no_grad()
    def _sync_agent_encoder(self, frames: Tensor, is_first_round: bool) -> dict[str, float]:
        """Whiten the new encoder on `frames`, align its latents with those of the agent's, and copy it to the agent."""
        encoder = self.model.encoder.eval()
        batches: Sequence[Tensor] = frames.to(self._device).split(encoder.batch_size)
        encoder.fit_whitening(batches, self._settings.sample_latents)
        metrics = {}
        if not is_first_round:
            target_latents = torch.cat([self._agent.encoder.encode(batch) for batch in batches])
            metrics["latent_shift"] = encoder.align(batches, target_latents)
        self._agent.encoder.load_state_dict(encoder.state_dict())
        return metrics

    @torch.no_grad()
    def _compute_pose_errors(self, row_indices: np.ndarray) -> dict[str, float]:
        """Return the estimator's RMS errors, as fractions of the true motion between two views, for logging only."""
        if not self._pose_estimator or np.isnan(self._replay_buffer.poses).any():
            return {}
        batches = np.array_split(row_indices, _CALIBRATION_SCENE_COUNT // _POSE_ERROR_BATCH_SIZE)
        estimates = [self._estimate_poses(self._get_frames(batch), batch)[:, 1] for batch in batches]
        estimated_motion = torch.cat(estimates).double().cpu()
        true_motion = self._get_reported_poses(row_indices)[:, 1].double().cpu()
        if not self._settings.pose_lessons:  # Unsupervised estimates have arbitrary axes and units.
            estimated_motion = estimated_motion @ (torch.linalg.pinv(estimated_motion) @ true_motion)
        squared_errors = ((estimated_motion - true_motion) ** 2).mean(0)
        squared_motion = (true_motion**2).mean(0) + 1e-12
        return {
            "place_error": math.sqrt(squared_errors[:2].sum() / squared_motion[:2].sum()),
            "turn_error": math.sqrt(squared_errors[2] / squared_motion[2]),
        }

    def get_state(self) -> Tree:
        return {
            "weights": get_weight_arrays(self.model),
            "learner": self._optimizer.get_state(),
            "handed": get_weight_arrays(self._agent.encoder),
            "pose_scale": self._pose_scale,
        }

    def load_state(self, state: Tree) -> None:
        self._optimizer.load_state(state["learner"])
        load_weight_arrays(self._agent.encoder, state["handed"])
        self._pose_scale = state.get("pose_scale")  # Format 1 has none.

"""Proximal policy optimization of an `ActorCritic`, on whole episodes. One generation is one rollout and its update."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mindseye.config.seeds import Stream, create_rng, sample_training_seeds
from mindseye.config.settings import Settings
from mindseye.models.actor_critic import ActorCritic
from mindseye.models.agent import Agent
from mindseye.models.seeding import build_seeded_module
from mindseye.optimizers.adam import AdamOptimizer, MomentSettings
from mindseye.optimizers.ppo_loss import (
    PPOBatch,
    PPOLosses,
    compute_log_probabilities,
    compute_ppo_losses,
    compute_value_targets,
)
from mindseye.optimizers.ppo_network import PPONetwork
from mindseye.optimizers.protocol import Trials
from mindseye.rollout.results import BPTT_LENGTH, PolicySamples, RolloutResult, Trajectory
from mindseye.rollout.runner import RolloutRunner
from mindseye.storage.files import Tree

_MAX_GRADIENT_NORM = 100.0
_MOMENT_SETTINGS = MomentSettings(muon_momentum=0.9, adam_beta2=0.99, adam_rate_fraction=0.5)
_SCHEDULE_EXPONENT = 1.4  # Episodes lengthen as the agent improves, so this is about linear in the decisions.
_MAX_PROGRESS = 0.98  # The learning rate stays at 2% of its peak after `ramp_generations`.
_SHARD_COUNT = 2  # Threads for each minibatch. It is fixed, so that the weights do not depend on the worker count.


class _Sequences(NamedTuple):
    """The decisions of a `PPOBatch`, as the sequences that the network reads. An MLP's have length 1."""

    rows: Tensor
    """(sequences, length): indices into the batch, and -1 after an episode's end."""
    lstm_states: Tensor
    """(sequences, 2 * lstm_size): the state before each sequence."""


def _concatenate_columns(rows: Sequence[Sequence[np.ndarray]]) -> list[Tensor]:
    return [torch.from_numpy(np.concatenate(parts)) for parts in zip(*rows, strict=True)]


class PPOOptimizer:
    """A `ControllerOptimizer`. The updates run on the CPU, since the network is small."""

    needs_trajectories = True

    def __init__(self, settings: Settings, agent: Agent, runner: RolloutRunner) -> None:
        controller = agent.controller
        assert isinstance(controller, ActorCritic)
        self._settings = settings
        self._controller = controller
        self._sequence_length = BPTT_LENGTH if controller.lstm_size else 1
        self._threads = ThreadPoolExecutor(runner.pool.workers)
        rng = create_rng(settings.seed, Stream.POLICY_INIT)
        self._network = build_seeded_module(lambda: PPONetwork(controller, agent.interface.action_prior), rng)
        self._gradient_optimizer = AdamOptimizer(
            "ppo_learning_rate",
            self._network,
            settings.ppo_learning_rate,
            settings.ramp_generations,
            _MAX_GRADIENT_NORM,
            self._threads,
            _MOMENT_SETTINGS,
        )

    def sample_initial_trials(self) -> Trials:
        return self._create_trials(0, Stream.POOL)

    def initialize(self, trials: Trials, result: RolloutResult | None) -> None:
        """The network is already initialized."""

    def ask(self, generation: int, input_moments: np.ndarray) -> Trials:
        return self._create_trials(generation, Stream.TRIALS)

    def tell(self, generation: int, result: RolloutResult) -> dict[str, float]:
        action_std = self._get_action_std(generation)
        batch, sequences = self._create_batch(result, action_std)
        if len(batch.inputs) < 2:
            return {}
        if generation & (generation - 1) == 0:  # At 0 and each power of 2, since the data change ever more slowly.
            value_scale = self._settings.value_scale or batch.value_targets.square().mean().sqrt().item()
            self._network.fit_normalization(batch.inputs, value_scale, preserve_outputs=generation > 0)
        advantages = batch.advantages
        metrics = {"explained_variance": 1 - (advantages.var() / (batch.value_targets.var() + 1e-8)).item()}
        batch = batch._replace(
            inputs=self._network.whiten_inputs(batch.inputs),
            advantages=(advantages - advantages.mean()) / (advantages.std() + 1e-8),
            value_targets=batch.value_targets / self._network.value_scale,
        )
        return metrics | self._train_epochs(generation, batch, sequences)

    def get_controller(self) -> np.ndarray:
        return self._network.export_weights(0.0)

    def get_latest_controllers(self) -> np.ndarray:
        return self.sample_initial_trials().controllers

    def count_episodes(self, generation_count: int) -> int:
        return self._settings.ppo_episodes * generation_count

    def get_state(self) -> Tree:
        return {"ppo": self._gradient_optimizer.get_state()}

    def load_state(self, state: Tree) -> None:
        self._gradient_optimizer.load_state(state["ppo"])

    def _get_progress(self, generation: int) -> float:
        return min((generation / self._settings.ramp_generations) ** _SCHEDULE_EXPONENT, _MAX_PROGRESS)

    def _get_action_std(self, generation: int) -> float | None:
        """Return None for discrete actions."""
        initial, final = self._settings.initial_action_std, self._settings.final_action_std
        return None if self._controller.is_discrete else initial + (final - initial) * self._get_progress(generation)

    def _create_trials(self, generation: int, stream: Stream) -> Trials:
        weights = self._network.export_weights(self._get_action_std(generation) or 1.0)
        rng = create_rng(self._settings.seed, stream, generation)
        return Trials(weights[None], sample_training_seeds(rng, self._settings.ppo_episodes))

    def _compute_targets(self, trajectory: Trajectory, samples: PolicySamples) -> np.ndarray:
        """Return the value targets of an episode. A last decision without a known outcome only supplies its value."""
        settings, stop_index = self._settings, self._controller.stop_index
        rewards, values = trajectory.rewards, samples.values[:, 0]
        has_stopped = stop_index is not None and trajectory.actions[-1, stop_index] < 0
        # Bootstrapping would hide the cost of a reward timeout, since no episode continues from such a state.
        has_timed_out = 0 < settings.patience <= len(rewards) and rewards[-settings.patience :].max() <= 0
        # For a controller that reads the elapsed time, the end of `time_horizon` is a terminal state.
        if (trajectory.terminal or has_timed_out or len(rewards) == settings.time_horizon) and not has_stopped:
            values = np.append(values, np.float32(0))
        targets = np.empty(len(values) - 1, np.float32)
        can_stop = stop_index is not None
        compute_value_targets(
            rewards[: len(targets)], values, settings.discount, settings.gae_lambda, can_stop, targets
        )
        return targets

    def _create_batch(self, result: RolloutResult, action_std: float | None) -> tuple[PPOBatch, _Sequences]:
        episodes, sequences, row_count = [], [], 0
        for trajectory, samples in zip(result.trajectories, result.policy_samples, strict=True):
            targets = self._compute_targets(trajectory, samples)
            episodes.append([targets, *(column[: len(targets)] for column in samples[:-1])])
            sequences.append(self._split_episode(row_count, len(targets), samples.lstm_states))
            row_count += len(targets)
        value_targets, inputs, values, distributions, noisy_outputs = _concatenate_columns(episodes)
        log_probabilities = compute_log_probabilities(distributions, noisy_outputs, action_std)
        batch = PPOBatch(inputs, noisy_outputs, log_probabilities, value_targets - values[:, 0], value_targets)
        return batch, _Sequences(*_concatenate_columns(sequences))

    def _split_episode(self, first_row: int, row_count: int, lstm_states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the fields of `_Sequences` for one episode."""
        sequence_count = math.ceil(row_count / self._sequence_length)
        rows = np.full(sequence_count * self._sequence_length, -1)
        rows[:row_count] = np.arange(first_row, first_row + row_count)
        initial_states = np.zeros((sequence_count, lstm_states.shape[1]), np.float32)
        if self._controller.lstm_size:
            initial_states[1:] = lstm_states[: len(initial_states[1:])]
        return rows.reshape(-1, self._sequence_length), initial_states

    def _train_epochs(self, generation: int, batch: PPOBatch, sequences: _Sequences) -> dict[str, float]:
        """Take the gradient steps of one generation, and return their mean losses."""
        settings = self._settings
        rng = create_rng(settings.seed, Stream.MINIBATCHES, generation)
        order = np.concatenate([rng.permutation(len(sequences.rows)) for _ in range(settings.ppo_epochs)])
        # A constant size lets PyTorch reuse its compiled LSTM, so a last, smaller minibatch is dropped.
        minibatch_size = min(math.ceil(settings.ppo_batch_size / self._sequence_length), len(sequences.rows))
        compute_gradients = partial(self._compute_gradients, generation, batch, sequences)
        schedule_step = int(self._get_progress(generation) * settings.ramp_generations)
        history: list[list[float]] = []
        for start in range(0, len(order) - minibatch_size + 1, minibatch_size):
            shards = np.array_split(order[start : start + minibatch_size], min(_SHARD_COUNT, minibatch_size))
            gradients, losses = zip(*self._threads.map(compute_gradients, shards), strict=True)
            self._gradient_optimizer.apply_gradients(schedule_step, gradients)
            history += losses
        return dict(zip(PPOLosses._fields, np.mean(history, 0).tolist(), strict=True))

    def _compute_gradients(
        self, generation: int, batch: PPOBatch, sequences: _Sequences, sequence_indices: np.ndarray
    ) -> tuple[Sequence[Tensor], list[float]]:
        """Return the gradients of one shard of a minibatch, and its `PPOLosses`."""
        settings = self._settings
        padded_rows, lstm_states = (column.index_select(0, torch.from_numpy(sequence_indices)) for column in sequences)
        padded_rows = padded_rows.T.flatten()
        inputs = batch.inputs.index_select(0, padded_rows.clamp(min=0)).unflatten(0, (self._sequence_length, -1))
        valid_indices = (padded_rows >= 0).nonzero()[:, 0]
        outputs = self._network(inputs, lstm_states).flatten(0, 1).index_select(0, valid_indices)
        rows = padded_rows.index_select(0, valid_indices)
        minibatch = PPOBatch(inputs, *(column.index_select(0, rows) for column in batch[1:]))
        losses = compute_ppo_losses(outputs, minibatch, self._get_action_std(generation), settings.ppo_clip_range)
        entropy_weight = settings.entropy_weight * (1 - self._get_progress(generation))
        loss = losses.policy_loss + settings.value_weight * losses.value_loss - entropy_weight * losses.entropy
        return self._gradient_optimizer.compute_gradients(loss / _SHARD_COUNT), [value.item() for value in losses]

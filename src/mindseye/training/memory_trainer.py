"""Training the memory (the RNN) on the search's recent episodes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from mindseye.config.seeds import Stream, create_rng
from mindseye.config.settings import Settings
from mindseye.models.memory import Memory, Mixture, PointPrediction
from mindseye.optimizers.adam import AdamOptimizer
from mindseye.rollout.results import Trajectory
from mindseye.storage.files import Tree

_MAX_GRADIENT_NORM = 1.0
_EPSILON = 1e-6
_TERMINATION_LOSS_WEIGHT = 10  # Terminations are rare.
_BURN_IN_DECISIONS = 5  # The memory needs several observed latents to infer velocity.
_REPLAY_TURNOVER_GENERATIONS = 4  # So one generation replaces at most a quarter of the replay buffer.


def _compute_window_sums(values: Tensor, window_size: int) -> Tensor:
    """Map `values` (time, episodes) to (time, episodes, 1): the sums of `values[t : t + window_size]`."""
    return functional.pad(values, (0, 0, 0, window_size - 1)).unfold(0, window_size, 1).contiguous().sum(-1, True)


class _Batch:
    """Trajectories padded to the longest. Tensors are (time, episodes, ...)."""

    def __init__(self, memory: Memory, trajectories: Sequence[Trajectory], delta: int, horizon: int = 0) -> None:
        device = memory.reward.weight.device
        self.latents, self.actions, self.rewards = (
            pad_sequence([torch.tensor(array, dtype=torch.float32) for array in arrays]).to(device)
            for arrays in zip(*(trajectory[:3] for trajectory in trajectories), strict=True)
        )
        self.target_latents = self.latents.roll(-delta, 0)
        self.target_rewards = _compute_window_sums(self.rewards, horizon or delta)
        lengths = torch.tensor([len(trajectory.latents) for trajectory in trajectories])
        remaining_counts = (lengths - torch.arange(len(self.latents))[:, None]).to(device)
        self._target_mask = remaining_counts > delta
        self.valid_mask = remaining_counts > 0
        if horizon:  # A mean, since a sum would be biased low in an episode's last `horizon` decisions.
            self.target_rewards /= _compute_window_sums(self.valid_mask.float(), horizon).clamp(min=1)
        is_terminal = torch.tensor([trajectory.terminal for trajectory in trajectories]).to(device)
        self.terminated_mask = (remaining_counts == 1) & is_terminal
        self.repeat_error = self.compute_masked_mean((self.latents - self.target_latents) ** 2)

    def compute_masked_mean(self, values: Tensor) -> Tensor:
        """Average `values` (time, episodes, features) over the decisions that have a target `delta` decisions later."""
        return (values.mean(-1) * self._target_mask).sum() / self._target_mask.sum().clamp(min=1)


def _unroll_open_loop(
    memory: Memory, input_latents: Tensor, actions: Tensor, open_loop_mask: Tensor
) -> tuple[Tensor, PointPrediction | Mixture]:
    """Return hidden states and predictions. Where `open_loop_mask` is True, the input is the previous prediction."""
    hidden = cell = input_latents.new_zeros(input_latents.shape[1], memory.lstm.hidden_size)
    predicted_latents = input_latents[0]
    hidden_states = []
    predictions = []
    for latents, action, is_open_loop in zip(input_latents, actions, open_loop_mask, strict=True):
        latents = torch.where(is_open_loop[:, None], predicted_latents, latents)
        hidden, cell = memory.step(latents, action, hidden, cell)
        hidden_states.append(hidden)
        predictions.append(memory.predict(latents, hidden))
        predicted_latents = predictions[-1].mean()
    return torch.stack(hidden_states), type(predictions[0])(*map(torch.stack, zip(*predictions, strict=True)))


def _run_forward_pass(
    memory: Memory, batch: _Batch, settings: Settings, rng: np.random.Generator
) -> tuple[Tensor, PointPrediction | Mixture]:
    """Return hidden states and predictions, with `memory_noise` and `memory_unroll` applied to the inputs.

    Both counter exposure bias: a memory trained only with teacher forcing diverges once it reads its own predictions.
    """
    latents = batch.latents
    length, episode_count, _ = latents.shape
    if settings.memory_noise:
        unit_noise = rng.standard_normal(latents.shape, np.float32)
        noise = unit_noise * rng.uniform(0, 2 * settings.memory_noise, (episode_count, 1))
        latents = latents + torch.from_numpy(noise).to(latents) * latents.flatten(0, 1).std(0, correction=0)
    if settings.memory_unroll:
        times = np.arange(length)[:, None]
        periods = 1 + rng.integers(settings.memory_unroll + 1, size=episode_count)
        open_loop_mask = torch.from_numpy((times % periods > 0) & (times >= _BURN_IN_DECISIONS)).to(latents.device)
        return _unroll_open_loop(memory, latents, batch.actions, open_loop_mask)
    hidden = memory.compute_hidden_states(latents, batch.actions)
    return hidden, memory.predict(latents, hidden)


def compute_memory_loss(
    memory: Memory, trajectories: Sequence[Trajectory], settings: Settings, rng: np.random.Generator
) -> Tensor:
    """Return the scalar training loss.

    Each squared error is divided by that of a trivial predictor, so the loss is independent of the environment's units.
    """
    batch = _Batch(memory, trajectories, settings.delta, settings.reward_horizon)
    hidden, prediction = _run_forward_pass(memory, batch, settings, rng)
    loss = batch.compute_masked_mean(prediction.compute_loss(batch.target_latents))
    if isinstance(prediction, PointPrediction):
        loss = loss / (batch.repeat_error + _EPSILON)
    centered_rewards = batch.target_rewards - batch.compute_masked_mean(batch.target_rewards)
    standardized_rewards = centered_rewards / (batch.compute_masked_mean(centered_rewards**2) + _EPSILON).sqrt()
    reward_loss = batch.compute_masked_mean((memory.reward(hidden) - standardized_rewards) ** 2)
    if memory.outcome:  # A dream's rewards come from this head, so it trains even if `reward_weight` is 0.
        loss = loss + (settings.reward_weight or 1) * _compute_outcome_loss(batch, *memory.predict_outcomes(hidden))
    return loss + settings.reward_weight * reward_loss


def _compute_outcome_loss(batch: _Batch, predicted_rewards: Tensor, termination_logits: Tensor) -> Tensor:
    weights = batch.valid_mask / batch.valid_mask.sum()
    variance = (weights * (batch.rewards - (weights * batch.rewards).sum()) ** 2).sum()
    termination_loss = functional.binary_cross_entropy_with_logits(
        termination_logits, batch.terminated_mask.float(), reduction="none"
    )
    reward_loss = (predicted_rewards - batch.rewards) ** 2 / (variance + _EPSILON)
    return (weights * (reward_loss + _TERMINATION_LOSS_WEIGHT * termination_loss)).sum()


@torch.no_grad()
def compute_prediction_errors(memory: Memory, trajectories: Sequence[Trajectory], delta: int) -> dict[str, float]:
    """Return the mean squared errors, `delta` decisions ahead, of `memory` and of repeating the current latents."""
    batch = _Batch(memory, trajectories, delta)
    error = batch.compute_masked_mean((memory(batch.latents, batch.actions).mean() - batch.target_latents) ** 2)
    return {"memory_error": error.item(), "repeat_error": batch.repeat_error.item()}


class MemoryTrainer:
    """Trains `memory` in place from a replay buffer of trajectories."""

    def __init__(self, settings: Settings, memory: Memory) -> None:
        self._settings = settings
        self._memory = memory
        if settings.memory_span:
            memory.apply_chrono_init(settings.memory_span)
        total_steps = settings.memory_generations * settings.memory_updates
        self._optimizer = AdamOptimizer("memory_rate", memory, settings.memory_rate, total_steps, _MAX_GRADIENT_NORM)
        self.replay: list[Trajectory] = []

    def add_trajectories(self, trajectories: list[Trajectory], generation: int = 0) -> dict[str, float]:
        """Add a random sample of `trajectories` to the replay buffer, and return the prediction errors on it."""
        capacity = self._settings.replay_episodes
        max_sample_size = -(-capacity // _REPLAY_TURNOVER_GENERATIONS)
        rng = create_rng(self._settings.seed, Stream.REPLAY_SAMPLE, generation)
        sample = [trajectories[index] for index in np.sort(rng.permutation(len(trajectories))[:max_sample_size])]
        self.replay = (self.replay + sample)[-capacity:]
        return compute_prediction_errors(self._memory, sample, self._settings.delta)

    def train_generation(self, generation: int) -> None:
        """Take the `memory_updates` gradient steps of `generation`."""
        settings = self._settings
        rng = create_rng(settings.seed, Stream.MEMORY, generation)
        for update_index in range(settings.memory_updates):
            loss = compute_memory_loss(self._memory, self._sample_batch(rng), settings, rng)
            gradients = self._optimizer.compute_gradients(loss)
            self._optimizer.apply_gradients(generation * settings.memory_updates + update_index, [gradients])
        if generation + 1 == settings.memory_generations and not settings.dream:
            self.replay = []

    def _sample_batch(self, rng: np.random.Generator) -> list[Trajectory]:
        batch_size = self._settings.memory_batch
        window_size = self._settings.memory_window
        if not window_size:
            return [self.replay[index] for index in rng.integers(len(self.replay), size=batch_size)]
        lengths = np.array([len(trajectory.latents) for trajectory in self.replay])
        indices = rng.choice(len(lengths), batch_size, p=lengths / lengths.sum())
        # Out-of-range starts are sampled and then clamped, so that an episode's two ends are not undersampled.
        starts = rng.integers(-window_size // 2, lengths[indices])
        starts = np.minimum(starts, lengths[indices] - window_size).clip(min=0)
        return [self.replay[index].get_window(start, window_size) for index, start in zip(indices, starts, strict=True)]

    def train_round(self, first_generation: int) -> None:
        """Take the gradient steps of `memory_round` generations at once."""
        stop_generation = min(first_generation + self._settings.memory_round, self._settings.memory_generations)
        for generation in range(first_generation, stop_generation):
            self.train_generation(generation)

    def get_state(self) -> Tree:
        return self._optimizer.get_state() | {"replay": self.replay}

    def load_state(self, state: Tree) -> None:
        self._optimizer.load_state(state)
        self.replay = [Trajectory(*trajectory) for trajectory in state["replay"]]

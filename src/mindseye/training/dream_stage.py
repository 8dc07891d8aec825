"""The search with every controller scored in a dream. Real episodes train the memory and supply the start states."""

from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from mindseye.config.seeds import Stream, create_rng, sample_training_seeds
from mindseye.config.settings import Settings
from mindseye.models.agent import Agent
from mindseye.optimizers.protocol import Trials
from mindseye.rollout.dream_runner import DREAMS_PER_SHARD, DreamRunner
from mindseye.rollout.results import RolloutResult, Trajectory
from mindseye.rollout.runner import RolloutRunner, gather_results
from mindseye.training.search_stage import SearchStage


class DreamStage(SearchStage):
    """A `SearchStage` in which `runner` runs only the episodes that train the memory."""

    def __init__(self, settings: Settings, agent: Agent, runner: RolloutRunner) -> None:
        dream_runner = DreamRunner(runner.pool, runner.env_config, DREAMS_PER_SHARD, settings, self._get_trajectories)
        super().__init__(settings, agent, dream_runner)
        self._real_runner = runner

    def _get_trajectories(self) -> Sequence[Trajectory]:
        assert self._memory_trainer
        return self._memory_trainer.replay

    def _submit_real_episodes(self, controllers: np.ndarray, stream: Stream) -> list[Future[RolloutResult]]:
        rng = create_rng(self._settings.seed, stream, self.completed_steps, 1)
        episode_count = self._settings.real_episodes if self._settings.optimizer == "ppo" else len(controllers)
        seeds = sample_training_seeds(rng, episode_count).reshape(len(controllers), -1)
        return self._real_runner.submit_pairs(self._agent, controllers, seeds, self._settings.patience, True)

    def _run_initial_trials(self, trials: Trials) -> None:
        """The memory is still untrained, so no dream can rank these controllers."""
        assert self._memory_trainer
        result = gather_results(self._submit_real_episodes(trials.controllers, Stream.POOL))
        self._memory_trainer.add_trajectories(result.trajectories)

    def _submit_training_episodes(
        self, trials: Trials, trial_futures: list[Future[RolloutResult]]
    ) -> list[Future[RolloutResult]]:
        if self.completed_steps % self._settings.real_every:
            return []
        return self._submit_real_episodes(trials.controllers, Stream.REAL_EPISODES)

    def _add_training_episodes(self, result: RolloutResult) -> dict[str, float]:
        """`real_mean` is only reported: it ranks no controller."""
        metrics = {"real_episodes": len(result.returns), "real_mean": result.returns.mean().item()}
        return super()._add_training_episodes(result) | metrics

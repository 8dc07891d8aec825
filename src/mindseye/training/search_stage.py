"""The second stage: optimize the controller while the memory trains beside it (the thesis' Figure 3.10)."""

from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import torch

from mindseye.config.seeds import FIRST_VALIDATION_SEED
from mindseye.config.settings import Settings
from mindseye.models.agent import Agent
from mindseye.optimizers.protocol import Trials
from mindseye.optimizers.registry import OPTIMIZERS
from mindseye.rollout.results import RolloutResult
from mindseye.rollout.runner import RolloutRunner, gather_results
from mindseye.storage.agent_file import pack_agent
from mindseye.storage.files import Tree
from mindseye.training.memory_trainer import MemoryTrainer

_MOMENTS_DECAY = 0.5  # Per generation.


def is_validation_due(settings: Settings, generation_count: int) -> bool:
    """Return True if a validation follows the first `generation_count` generations."""
    return generation_count % settings.validate_every == 0 or generation_count == settings.generations


class SearchStage:
    """A `Stage` whose step is one generation. `runner` runs the episodes that score the controllers."""

    name = "search"

    def __init__(self, settings: Settings, agent: Agent, runner: RolloutRunner) -> None:
        self._settings, self._agent, self._runner = settings, agent, runner
        self._memory_trainer = MemoryTrainer(settings, agent.memory) if agent.memory else None
        self.optimizer = OPTIMIZERS[settings.optimizer](settings, agent, runner)
        self._input_moments = np.zeros(())
        self._best_score = -np.inf
        self.best_agent = b""
        """The packed agent with the highest validation score so far, with the memory that it was scored with."""
        self.completed_steps = 0
        self.total_steps = settings.generations

    def estimate_work(self, step_count: int) -> float:
        return self.optimizer.count_episodes(step_count)

    def run_iteration(self) -> dict[str, float]:
        if self.completed_steps == 0:
            trials = self.optimizer.sample_initial_trials()
            self.optimizer.initialize(trials, self._run_initial_trials(trials))
        metrics = self._run_generation(self.completed_steps)
        self.completed_steps += 1
        if is_validation_due(self._settings, self.completed_steps):
            metrics["validation"] = self.validate()
        return metrics

    def _run_initial_trials(self, trials: Trials) -> RolloutResult | None:
        record = self._memory_trainer is not None
        result = gather_results(self._runner.submit(self._agent, *trials, self._settings.patience, record))
        if self._memory_trainer:
            self._memory_trainer.add_trajectories(result.trajectories)
        return result

    def _run_generation(self, generation: int) -> dict[str, float]:
        settings = self._settings
        is_memory_phase = generation < settings.memory_generations
        memory_trainer = self._memory_trainer if is_memory_phase else None
        trials = self.optimizer.ask(generation, self._input_moments)
        if memory_trainer and settings.memory_round and generation % settings.memory_round == 0:
            memory_trainer.train_round(generation)
        record = is_memory_phase or self.optimizer.needs_trajectories
        trial_futures = self._runner.submit(self._agent, *trials, settings.patience, record)
        training_futures = self._submit_training_episodes(trials, trial_futures)
        if memory_trainer and not settings.memory_round:
            memory_trainer.train_generation(generation)  # The workers have a copy of the weights before this update.
        result = gather_results(trial_futures)
        metrics = {
            "mean": result.returns.mean().item(),
            "best": result.returns.reshape(len(trials.controllers), -1).mean(1).max().item(),
            "episodes": len(result.returns),
            "decisions": result.decision_counts.sum().item(),
        }
        if training_futures:
            metrics |= self._add_training_episodes(gather_results(training_futures))
        return metrics | self.optimizer.tell(generation, result)

    def _submit_training_episodes(
        self, trials: Trials, trial_futures: list[Future[RolloutResult]]
    ) -> list[Future[RolloutResult]]:
        """Return the episodes that train the memory and update the input moments in this generation."""
        return trial_futures if self.completed_steps < self._settings.memory_generations else []

    def _add_training_episodes(self, result: RolloutResult) -> dict[str, float]:
        self._input_moments = _MOMENTS_DECAY * self._input_moments + result.input_moments
        if not self._memory_trainer:
            return {}
        return self._memory_trainer.add_trajectories(result.trajectories, self.completed_steps + 1)

    def validate(self) -> float:
        """Score the optimizer's controller in the test's environment, and keep it if it is the best so far."""
        settings = self._settings
        seeds = FIRST_VALIDATION_SEED + np.arange(settings.validation_episodes)
        controller = self.optimizer.get_controller()
        runner = replace(self._runner, env_config=replace(self._runner.env_config, generated_share=0.0))
        score = runner.run_episodes(self._agent, controller[None], seeds).returns.mean().item()
        # Each dream validation has other start states, so only the latest counts.
        if score > self._best_score or settings.dream:
            # An encoder that is still training is provisional, so the next validation must replace this agent.
            is_provisional = settings.trains_vision_online and self.completed_steps < settings.memory_generations
            self._best_score = -np.inf if is_provisional else score
            self._agent.weights.copy_(torch.from_numpy(controller))
            self.best_agent = pack_agent(self._agent)
            self._agent.weights.zero_()  # As after a resume, so that the shard cache's keys are the same.
        return score

    def get_state(self) -> Tree:
        return self.optimizer.get_state() | {
            "memory": self._memory_trainer.get_state() if self._memory_trainer else None,
            "moments": self._input_moments,
            "best_score": np.array(self._best_score),
            "best_agent": np.frombuffer(self.best_agent, np.uint8),
        }

    def load_state(self, state: Tree) -> None:
        self.optimizer.load_state(state)
        if self._memory_trainer:
            self._memory_trainer.load_state(state["memory"])
        self._input_moments = state["moments"]
        self._best_score = state["best_score"].item()
        self.best_agent = state["best_agent"].tobytes()

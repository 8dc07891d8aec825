"""The thesis' controller optimizer: CMA-ES, here with whitened steps and trials on hard seeds."""

import math

import numpy as np

from mindseye.config.seeds import Stream, create_rng, sample_training_seeds
from mindseye.config.settings import Settings
from mindseye.models.agent import Agent
from mindseye.models.controller import Controller
from mindseye.optimizers.evolution_strategy import EvolutionStrategy
from mindseye.optimizers.fitness import compute_fitness
from mindseye.optimizers.protocol import Trials
from mindseye.optimizers.search_space import SearchSpace, compute_whitening_basis
from mindseye.optimizers.stopping import add_stopping_variants
from mindseye.rollout.results import RolloutResult
from mindseye.rollout.runner import RolloutRunner
from mindseye.storage.files import Tree

_HARD_SEED_FRACTION = 0.03  # Of the scouted seeds, those with the lowest returns.
_MAX_HARD_SEED_COUNT = 48
_RESTART_AVERAGE_GENERATIONS = 4


def compute_trial_counts(settings: Settings, generations: np.ndarray) -> np.ndarray:
    """Return the number of episodes for each candidate in each of `generations`."""
    return np.interp(generations, [0, settings.ramp_generations], [settings.first_trials, settings.trials]).round()


def is_scouting_due(settings: Settings, generation_count: int) -> bool:
    """Return True if hard seeds are searched for after `generation_count` generations."""
    is_memory_frozen = generation_count >= settings.memory_generations  # Before this, most seeds are hard.
    return is_memory_frozen and bool(settings.hard_share) and generation_count % settings.scout_every == 0


class CMAESOptimizer:
    """A `ControllerOptimizer`. It uses `runner` to find hard seeds and to compare stopping rules."""

    needs_trajectories = False

    def __init__(self, settings: Settings, agent: Agent, runner: RolloutRunner) -> None:
        assert isinstance(agent.controller, Controller)
        self._controller = agent.controller
        self._settings, self._agent, self._runner = settings, agent, runner
        self._hard_seeds = np.empty(0, np.int64)

    def sample_initial_trials(self) -> Trials:
        settings, controller, interface = self._settings, self._controller, self._agent.interface
        rng = create_rng(settings.seed, Stream.POOL)
        sample = rng.standard_cauchy if settings.pool_distribution == "cauchy" else rng.standard_normal
        steps = (settings.pool_scale * sample((settings.pool, controller.size))).astype(np.float32)
        controllers = SearchSpace(np.zeros((), np.float32), self._create_basis(0)).to_weights(controller, steps)
        controllers[:, -interface.action_size :] += interface.action_prior
        return Trials(controllers, sample_training_seeds(rng, settings.first_trials))

    def initialize(self, trials: Trials, result: RolloutResult | None) -> None:
        if result is None:
            origin = trials.controllers.mean(0)
        elif self._settings.start_at_zero:
            origin = np.zeros_like(trials.controllers[0])
        else:
            origin = trials.controllers[self._get_scores(0, result, len(trials.controllers)).mean(1).argmax()]
        self._start_search(SearchSpace(origin, self._create_basis(0)), 0)

    def ask(self, generation: int, input_moments: np.ndarray) -> Trials:
        if generation and generation in (self._settings.early_whitening, self._settings.memory_generations):
            self._restart_search(generation, input_moments)
        self._steps = self._strategy.ask()
        self._candidates = self._space.to_weights(self._controller, self._steps)
        return Trials(self._candidates, self._sample_trial_seeds(generation))

    def tell(self, generation: int, result: RolloutResult) -> dict[str, float]:
        scores = self._get_scores(generation, result, len(self._candidates))
        self._strategy.tell(self._steps, compute_fitness(scores, self._candidates, self._settings, generation))
        metrics = {"sigma": self._strategy.sigma}
        if is_scouting_due(self._settings, generation + 1):
            metrics["scouting"] = self._find_hard_seeds(generation + 1)
        return metrics

    def get_controller(self) -> np.ndarray:
        return self._compute_mean_controller(math.ceil(self._settings.average_share * self._strategy.generation) or 1)

    def get_latest_controllers(self) -> np.ndarray:
        return self._space.to_weights(self._controller, self._strategy.get_latest_steps())

    def count_episodes(self, generation_count: int) -> int:
        return self._settings.population * int(compute_trial_counts(self._settings, np.arange(generation_count)).sum())

    def get_state(self) -> Tree:
        return {"evolution": self._strategy.get_state(), "space": self._space, "hard_seeds": self._hard_seeds}

    def load_state(self, state: Tree) -> None:
        self._start_search(SearchSpace(*state["space"]), state["evolution"]["first_generation"])
        self._strategy.load_state(state["evolution"])
        self._hard_seeds = state["hard_seeds"]

    def _start_search(self, space: SearchSpace, generation: int) -> None:
        self._space = space
        self._strategy = EvolutionStrategy(len(space.origin), self._settings, self._settings.seed, generation)

    def _create_basis(self, generation: int, input_moments: np.ndarray | None = None) -> np.ndarray:
        """Return a basis, whitened if `input_moments` is given, that fixes the weights of inputs not yet readable."""
        settings = self._settings
        readable_mask = np.ones(self._controller.get_first_layer_indices().shape[1], bool)
        is_memory_readable = settings.read_unfrozen_memory or generation >= settings.memory_generations
        readable_mask[self._agent.memory_input_slice] = is_memory_readable
        basis = np.diag(readable_mask.astype(np.float32))
        if input_moments is not None:
            block = np.ix_(readable_mask, readable_mask)
            basis[block] = compute_whitening_basis(input_moments[block], settings.whitening_floor)
        return basis

    def _restart_search(self, generation: int, input_moments: np.ndarray) -> None:
        is_whitened = bool(self._settings.whitening_floor)
        if is_whitened or not self._settings.read_unfrozen_memory:
            basis = self._create_basis(generation, input_moments if is_whitened else None)
            self._start_search(SearchSpace(self._select_restart_origin(generation), basis), generation)

    def _select_restart_origin(self, generation: int) -> np.ndarray:
        settings = self._settings
        controller = self._compute_mean_controller(_RESTART_AVERAGE_GENERATIONS)
        candidates = add_stopping_variants(self._agent, controller)
        if generation < settings.memory_generations or len(candidates) == 1:
            return controller
        seeds = sample_training_seeds(create_rng(settings.seed, Stream.STOPPING), settings.scout_episodes)
        returns = self._runner.run_episodes(self._agent, candidates, seeds, settings.patience).returns
        return candidates[returns.reshape(len(candidates), -1).mean(1).argmax()]

    def _compute_mean_controller(self, generation_count: int) -> np.ndarray:
        """Return the distribution's mean, averaged over the last `generation_count` generations."""
        mean_step = self._strategy.compute_average_mean(generation_count)
        return self._space.to_weights(self._controller, mean_step[None])[0]

    def _get_scores(self, generation: int, result: RolloutResult, candidate_count: int) -> np.ndarray:
        """Return (candidates, trials). Penalties at the start can make inaction a local optimum, so they may wait."""
        scores = result.positive_returns if generation < self._settings.lenient_generations else result.returns
        return scores.reshape(candidate_count, -1)

    def _sample_trial_seeds(self, generation: int) -> np.ndarray:
        """All candidates share the seeds, which reduces the variance of the ranking."""
        rng = create_rng(self._settings.seed, Stream.TRIALS, generation)
        trial_count = int(compute_trial_counts(self._settings, np.array(generation)))
        hard_count = min(int(trial_count * self._settings.hard_share), len(self._hard_seeds))
        hard_seeds = rng.choice(self._hard_seeds, hard_count, replace=False)
        return np.concatenate([hard_seeds, sample_training_seeds(rng, trial_count - hard_count)])

    def _find_hard_seeds(self, generation_count: int) -> float:
        """Run the mean controller on new seeds, keep those with the lowest returns, and return the mean return.

        Rare failures dominate the mean return, but a few random trials seldom include one.
        """
        settings = self._settings
        rng = create_rng(settings.seed, Stream.SCOUTING, generation_count)
        seeds = sample_training_seeds(rng, settings.scout_episodes)
        controllers = self._compute_mean_controller(1)[None]
        returns = self._runner.run_episodes(self._agent, controllers, seeds, settings.patience).returns
        hardest_indices = np.argsort(returns, kind="stable")[: math.ceil(_HARD_SEED_FRACTION * len(seeds))]
        self._hard_seeds = np.concatenate([self._hard_seeds, seeds[hardest_indices]])[-_MAX_HARD_SEED_COUNT:]
        return returns.mean().item()

"""The rank-based fitness that CMA-ES maximizes."""

import numpy as np
from scipy.stats import rankdata

from mindseye.config.settings import CMAESSettings
from mindseye.errors import MindseyeError


def compute_fitness(
    returns: np.ndarray, candidates: np.ndarray, settings: CMAESSettings, generation: int
) -> np.ndarray:
    """Return the fitness (candidates,) from `returns` (candidates, trials) and weights `candidates` (candidates, size).

    Raises `MindseyeError` if a return is not finite.
    """
    for candidate_index, trial_index in np.argwhere(~np.isfinite(returns)):
        raise MindseyeError(
            f"candidate {candidate_index} has return {returns[candidate_index, trial_index]} in generation "
            f"{generation}; expected a finite number"
        )
    # In a mean, the position of a crash outweighs differences in speed. Ranks by trial underweight crashes instead.
    scores = returns if generation < settings.rank_generations else returns.mean(1, keepdims=True)
    # Weights that no trial exercises would otherwise drift, and then fail in the rare state that depends on them.
    norm_ranks = rankdata((candidates**2).sum(1), "min").astype(int) - 1
    return (rankdata(scores, "min", axis=0).astype(int) - 1).mean(1) - settings.weight_decay * norm_ranks

"""CMA-ES, from pycma, in a form that can be stored without a pickle."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from mindseye.config.seeds import Stream, create_rng
from mindseye.config.settings import CMAESSettings
from mindseye.storage.files import Tree

with warnings.catch_warnings(action="ignore"):  # pycma warns if matplotlib is not installed.
    import cma

_SILENT_VERBOSITY = -9
_MAX_FULL_COVARIANCE_DIMENSION = 2000  # Above this dimension, a full covariance matrix costs more than the episodes.


@contextmanager
def _silence_pycma() -> Iterator[None]:
    """pycma keeps its verbosity in a global, which the caller's own optimizers also read."""
    previous_verbosity = cma.utilities.utils.global_verbosity
    cma.utilities.utils.global_verbosity = _SILENT_VERBOSITY
    try:
        yield
    finally:
        cma.utilities.utils.global_verbosity = previous_verbosity


class EvolutionStrategy:
    """Maximizes fitness over steps in `dimension` dimensions, starting from the zero vector.

    Its state is the history of steps and fitness values, which `load_state` replays on a new instance.
    """

    def __init__(self, dimension: int, settings: CMAESSettings, seed: int, first_generation: int = 0) -> None:
        self._seed = seed
        self._first_generation = first_generation
        self._history: list[tuple[np.ndarray, np.ndarray]] = []
        self._means: list[np.ndarray] = []
        self._rng = create_rng(seed, Stream.CANDIDATES)
        options = {
            "popsize": settings.population,
            "CMA_diagonal": dimension > _MAX_FULL_COVARIANCE_DIMENSION,
            "CMA_mirrors": 0,
            # From 300 dimensions, pycma's default is two-point adaptation, which injects mirrored samples.
            "AdaptSigma": cma.sigma_adaptation.CMAAdaptSigmaCSA,
            "seed": np.nan,  # Otherwise pycma reseeds NumPy's global generator.
            "randn": self._sample_normal,
            "verbose": _SILENT_VERBOSITY,
            "signals_filename": "",
        }
        with _silence_pycma():
            self._strategy = cma.CMAEvolutionStrategy(np.zeros(dimension), settings.sigma, options)
        self._settings = settings

    def _sample_normal(self, *shape: int) -> np.ndarray:
        return self._rng.standard_normal(shape)

    @property
    def generation(self) -> int:
        return self._first_generation + len(self._history)

    @property
    def sigma(self) -> float:
        return float(self._strategy.sigma)

    def compute_average_mean(self, generation_count: int) -> np.ndarray:
        """Return the mean averaged over the last `generation_count` generations, which reduces the trials' noise."""
        return np.array(self._means[-generation_count:]).mean(0)

    def get_latest_steps(self) -> np.ndarray:
        return self._history[-1][0]

    @_silence_pycma()
    def ask(self) -> np.ndarray:
        """Sample the next generation's steps, float32 (population, dimension)."""
        self._rng = create_rng(self._seed, Stream.CANDIDATES, self.generation)
        return np.array(self._strategy.ask(), np.float32)

    @_silence_pycma()
    def tell(self, steps: np.ndarray, fitness: np.ndarray) -> None:
        """Update the distribution from the last `ask`'s `steps` and their `fitness` (population,)."""
        self._strategy.tell(list(steps.astype(float)), (-fitness).tolist(), check_points=False)
        self._strategy.sigma = max(self._strategy.sigma, self._settings.min_sigma_share * self._settings.sigma)
        self._history.append((steps, fitness))
        self._means.append(np.array(self._strategy.mean, np.float32))

    def get_state(self) -> Tree:
        # Steps are stored, not resampled, since the eigenvectors and hence the samples can differ between CPUs.
        return {"first_generation": self._first_generation, "history": self._history}

    def load_state(self, state: Tree) -> None:
        self._first_generation = state["first_generation"]
        for steps, fitness in state["history"]:
            self.ask()
            self.tell(steps, fitness)

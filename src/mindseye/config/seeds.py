"""Random number streams, and the disjoint ranges of episode seeds for training, validation and testing."""

from enum import IntEnum

import numpy as np

FIRST_VALIDATION_SEED = 900_000_000
FIRST_TEST_SEED = 1_000_000_000
MAX_SEED = 2**62


class Stream(IntEnum):
    """Independent random number streams. The values determine seeded results, so only append new members."""

    VISION_INIT = 0
    VISION = 1
    WHITENING = 2
    MEMORY_INIT = 3
    MEMORY = 4
    POOL = 5
    CANDIDATES = 6
    TRIALS = 7
    SCOUTING = 8
    VIEW_COUNT = 9
    REPLAY = 10
    STOPPING = 11
    REAL_EPISODES = 12
    POSE_ESTIMATOR_INIT = 13
    REPLAY_SAMPLE = 14
    POLICY_INIT = 15
    MINIBATCHES = 16


def create_rng(seed: int, stream: Stream, step: int = 0, shard: int = 0) -> np.random.Generator:
    """Return the generator for one step and shard. None is reused across steps, so checkpoints store no RNG state."""
    return np.random.default_rng([seed, stream, step, shard])


def sample_training_seeds(rng: np.random.Generator, count: int) -> np.ndarray:
    """Return `count` episode seeds below `FIRST_VALIDATION_SEED`."""
    return rng.integers(FIRST_VALIDATION_SEED, size=count)

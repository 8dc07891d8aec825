"""Random numbers for a batch of episodes, where each episode's values depend only on its seed."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

_OFFSET_BITS = 18
_MAX_SAMPLE_SIZE = 2**15  # The maximum of the setting `mixtures` times that of `latents`.
_MULTIPLIER, _INCREMENT = 6364136223846793005, 1442695040888963407  # Knuth's MMIX


@cache
def _get_normal_table(device: torch.device) -> Tensor:
    values = np.random.default_rng(0).standard_normal(2**_OFFSET_BITS + _MAX_SAMPLE_SIZE, np.float32)
    return torch.from_numpy(values).to(device)


class Noise:
    """A batch of random number generators, one for each of `seeds`, which is int64 (episodes,) on the target device.

    A `torch.Generator` for each episode would take more time than the networks. Instead, each episode has a linear
    congruential generator, which selects the offset of a sample in a shared table of standard normal values.
    """

    def __init__(self, seeds: Tensor) -> None:
        self._states = seeds.clone()

    def select(self, episode_indices: Tensor) -> Noise:
        """Return a copy of the generators at `episode_indices`."""
        return Noise(self._states.index_select(0, episode_indices))

    def normal(self, *shape: int) -> Tensor:
        """Sample standard normal values (episodes, *shape)."""
        self._states.mul_(_MULTIPLIER).add_(_INCREMENT)  # In place, so that a CUDA graph's replay advances them.
        offsets = (self._states >> (64 - _OFFSET_BITS)) & (2**_OFFSET_BITS - 1)
        return _get_normal_table(offsets.device).unfold(0, math.prod(shape), 1)[offsets].view(-1, *shape)

    def gumbel(self, *shape: int) -> Tensor:
        """Sample standard Gumbel values (episodes, *shape)."""
        return -(-torch.special.log_ndtr(self.normal(*shape))).log()

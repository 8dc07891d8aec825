"""Seeding PyTorch from NumPy generators."""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn


def create_torch_generator(rng: np.random.Generator, device: torch.device | None = None) -> torch.Generator:
    """Return a generator on `device`, seeded with one sample of `rng`."""
    return torch.Generator(device).manual_seed(int(rng.integers(2**63)))


def build_seeded_module[Module: nn.Module](build_module: Callable[[], Module], rng: np.random.Generator) -> Module:
    """Call `build_module` with PyTorch's global generator seeded from `rng`, then restore that generator's state."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.set_state(create_torch_generator(rng).get_state())
        return build_module()

"""Controllers that stop permanently once the memory's predicted reward falls below a threshold.

CMA-ES is slow to find these: each small step toward one only slows the agent down.
"""

import numpy as np

from mindseye.models.agent import Agent
from mindseye.models.controller import Controller

_THRESHOLDS = np.linspace(-1.0, 0.0, 6)  # Of the predicted reward, in standard deviations.
_REWARD_WEIGHT = 4.0
_LATCH_WEIGHT = 2.0  # The weight of the previous action, which makes a stop permanent.


def add_stopping_variants(agent: Agent, controller: np.ndarray) -> np.ndarray:
    """Return (variants, controller.size): `controller`, then one for each threshold if the architecture allows it."""
    architecture = agent.architecture
    stop_action_index = agent.interface.rest_action
    has_required_inputs = (
        architecture.controller_reads_reward
        and architecture.controller_reads_action
        and architecture.controller_input != "z"
    )
    if stop_action_index is None or not has_required_inputs or architecture.controller_hidden:
        return controller[None]
    assert isinstance(agent.controller, Controller)
    weight_indices = agent.controller.get_first_layer_indices()[stop_action_index]
    reward_input_index = agent.memory_input_slice.stop - 1
    variants = np.tile(controller, (len(_THRESHOLDS), 1))
    variants[:, weight_indices] = 0
    variants[:, weight_indices[reward_input_index]] = _REWARD_WEIGHT
    variants[:, weight_indices[reward_input_index + 1 + stop_action_index]] = _LATCH_WEIGHT
    variants[:, weight_indices[-1]] = 1 - _LATCH_WEIGHT - _REWARD_WEIGHT * _THRESHOLDS
    return np.vstack([controller, variants])

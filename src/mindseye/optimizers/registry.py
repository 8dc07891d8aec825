"""The controller optimizers, by the value of the `optimizer` setting."""

from collections.abc import Callable

from mindseye.config.settings import Settings
from mindseye.models.agent import Agent
from mindseye.optimizers.cmaes import CMAESOptimizer
from mindseye.optimizers.ppo import PPOOptimizer
from mindseye.optimizers.protocol import ControllerOptimizer
from mindseye.rollout.runner import RolloutRunner

OPTIMIZERS: dict[str, Callable[[Settings, Agent, RolloutRunner], ControllerOptimizer]] = {
    "cmaes": CMAESOptimizer,
    "ppo": PPOOptimizer,
}

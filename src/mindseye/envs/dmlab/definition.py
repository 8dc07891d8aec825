"""The definition of `dmlab`."""

from collections.abc import Mapping

import numpy as np

from mindseye.config.settings import Settings, SettingValues
from mindseye.envs.batched_env import BatchedEnv
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.maze.definition import DEFINITION as MAZE_DEFINITION
from mindseye.envs.maze.definition import MAZE_CMAES_DEFAULTS, MAZE_PPO_DEFAULTS, MAZE_TASK_DEFAULTS, MazeTaskDefinition

# The engine is far slower than `maze`, so this is the same search with a sixtieth of the decisions.
_CMAES_DEFAULTS: SettingValues = MAZE_CMAES_DEFAULTS | {
    "vision_steps": 2000,
    "context_views": 2,
    "reward_horizon": 48,
    "early_whitening": 4,
    "memory_generations": 56,
    "lenient_generations": 56,
    "scout_episodes": 48,
    "patience": 30,
    "sigma": 0.18,
    "pool": 64,
    "population": 32,
    "trials": 4,
    "ramp_generations": 100,
    "generations": 60,
    "validate_every": 60,
    "validation_episodes": 32,
    "test_episodes": 200,
    "shard_episodes": 4,
}
_DEFAULTS: SettingValues = MAZE_TASK_DEFAULTS | {"optimizer": "ppo", "test_episodes": 200}
_OPTIMIZER_SETTINGS: Mapping[str, SettingValues] = {
    "cmaes": _CMAES_DEFAULTS,
    "ppo": MAZE_PPO_DEFAULTS | {"train_in_simulator": True},
}


def _create_simulator_config() -> EnvConfig:
    """Return `maze` with the layouts of the engine's maps."""
    from mindseye.envs.dmlab.env import get_lab_layouts

    return EnvConfig(MAZE_DEFINITION.name, get_lab_layouts())


class LabDefinition(MazeTaskDefinition):
    name = "dmlab"
    default_settings = _DEFAULTS
    optimizer_settings = _OPTIMIZER_SETTINGS
    setting_names = (*MAZE_DEFINITION.setting_names, "train_in_simulator")

    def create_env(self, env_config: EnvConfig) -> BatchedEnv:
        from mindseye.envs.dmlab.env import BatchedLabEnv

        return BatchedLabEnv()

    def get_training_config(self, env_config: EnvConfig, settings: Settings) -> EnvConfig:
        return _create_simulator_config() if settings.train_in_simulator else env_config

    def shares_layouts(self, env_config: EnvConfig, training_config: EnvConfig) -> bool:
        return training_config.env == self.name

    def compute_baselines(self, env_config: EnvConfig, seeds: np.ndarray) -> dict[str, dict[str, float]]:
        """They run in `maze`, with the same walls and starts. The engine would take four times the agent's time."""
        return MAZE_DEFINITION.compute_baselines(_create_simulator_config(), seeds)


DEFINITION = LabDefinition()

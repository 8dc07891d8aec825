"""`EnvDefinition`: all that the shared code knows about one environment."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mindseye.config.settings import EnvSettings, Settings, SettingValues
from mindseye.envs.agent_interface import AgentInterface
from mindseye.envs.batched_env import BatchedEnv
from mindseye.envs.env_config import EnvConfig
from mindseye.errors import MindseyeError

if TYPE_CHECKING:
    import torch

    from mindseye.envs.cuda import CudaSimulator


class GymnasiumSpec(NamedTuple):
    """The arguments of `gymnasium.register` for a built-in environment."""

    id: str
    entry_point: str
    vector_entry_point: str
    max_episode_steps: int
    reward_threshold: float | None = None


class ReportLabels(NamedTuple):
    """How the report labels an environment's actions and figures."""

    action_names: tuple[str, str] = ("First action", "Second action")
    """The axes of `EnvDefinition.project_actions`."""
    has_steering: bool = False
    """True if the environment's first action steers, so that the steering measures apply."""
    thesis_references: Mapping[str, str] = MappingProxyType({})
    """The thesis' figure or video that corresponds to a report item, by the item's name."""


class EnvDefinition:
    """The defaults, action mapping, baselines, report labels, Gymnasium classes and CUDA kernels of an environment.

    A built-in environment subclasses this in `mindseye/envs/NAME/definition.py`, sets `name`, implements
    `build_interface` and `create_env`, and assigns an instance to `DEFINITION`. `import mindseye` imports that module,
    so it must import Numba and PyTorch only inside methods.
    """

    name: str
    default_settings: SettingValues = MappingProxyType({})
    """What this environment changes in the defaults of `Settings`."""
    optimizer_settings: Mapping[str, SettingValues] = MappingProxyType({})
    """What it adds to `default_settings` for each value of `optimizer`."""
    preset_settings: Mapping[str, SettingValues] = MappingProxyType({})
    """What it adds to each preset, by name. A name that `config.presets` lacks is a preset of this environment."""
    setting_names: tuple[str, ...] = ()
    """The fields of `EnvSettings` that it reads."""
    accepts_arguments = False
    """True if it takes `env_arguments`."""
    samples_views = False
    """True if `create_env` returns a `ViewSampler`. Otherwise the vision model trains on episodes of random actions."""
    has_numba_kernels = False
    """True if its first episode compiles kernels, so that one worker should run an episode before the others."""
    has_cuda_kernels = False
    """True if it implements `create_cuda_simulator`."""
    gymnasium_spec: GymnasiumSpec | None = None
    outcome_formats: Mapping[str, str] = MappingProxyType({})
    """A format string for each mean of `BatchedEnv.get_outcomes` that is printed beside a score."""
    report_labels = ReportLabels()

    def build_interface(self, env_config: EnvConfig, settings: EnvSettings) -> AgentInterface:
        """Return the observation format and the action mapping of a new agent."""
        raise NotImplementedError

    def create_env(self, env_config: EnvConfig) -> BatchedEnv:
        """Return the batched environment, before its first reset."""
        raise NotImplementedError

    def create_env_for_agent(self, env_config: EnvConfig, interface: AgentInterface) -> BatchedEnv:
        """Return `create_env(env_config)`. Raises `MindseyeError` if an agent with `interface` cannot act in it."""
        expected = self.build_interface(env_config, EnvSettings())
        interface.check_compatible(self.name, expected)
        if interface.rows != expected.rows or bool(interface.gym_divisor) != bool(expected.gym_divisor):
            hint = f"; use {self.gymnasium_spec.id}" if self.gymnasium_spec else ""
            raise MindseyeError(
                "the agent was trained in a Gymnasium environment, whose crop or action units differ from "
                f"{self.name}'s{hint}"
            )
        return self.create_env(env_config)

    def create_cuda_simulator(self, host_env: BatchedEnv, device: torch.device) -> CudaSimulator:
        """Return a simulator that runs the episodes of `host_env` on `device`."""
        raise NotImplementedError

    def get_training_config(self, env_config: EnvConfig, settings: Settings) -> EnvConfig:
        """Return the environment that a run in `env_config` trains and validates in."""
        return env_config

    def get_tuned_settings(self, preset: str, settings: Settings) -> SettingValues:
        """Return further defaults that depend on the otherwise resolved `settings`, such as their vision model."""
        return {}

    def get_default_layouts(self) -> tuple[str, ...]:
        """Return `EnvConfig.layouts` for a run that gives neither `--layouts` nor `--generated`."""
        return ()

    def read_layouts(self, env_name: str, paths: Sequence[Path]) -> tuple[str, ...]:
        """Return `EnvConfig.layouts` for `--layouts`. `paths` is empty for `--generated`."""
        raise MindseyeError(f"--layouts and --generated are for the maze, not {env_name}")

    def shares_layouts(self, env_config: EnvConfig, training_config: EnvConfig) -> bool:
        """Return True if episodes of `env_config` can have a layout that `training_config` has."""
        return not set(env_config.layouts).isdisjoint(training_config.layouts)

    def compute_baselines(self, env_config: EnvConfig, seeds: np.ndarray) -> dict[str, dict[str, float]]:
        """Return the `mean` return and mean outcomes of each scripted policy on `seeds`, by the policy's name."""
        return {}

    def project_actions(self, interface: AgentInterface, agent_actions: np.ndarray) -> np.ndarray:
        """Map `agent_actions` (decisions, action_size) to the two axes in [-1, 1] that the report plots."""
        return np.pad(agent_actions, ((0, 0), (0, 1)))[:, :2]

    def compute_measures(self, outcomes: Mapping[str, np.ndarray]) -> dict[str, float]:
        """Return the report's measures for `outcomes`, which have one element for each episode."""
        return {}

    def matches_gymnasium_id(self, env_id: str) -> bool:
        """Return True if the Gymnasium environment `env_id` has this environment's rules."""
        return self.gymnasium_spec is not None and env_id == self.gymnasium_spec.id

    def get_gymnasium_arguments(self, interface: AgentInterface) -> dict[str, Any]:
        """Return the keyword arguments that a matching Gymnasium environment needs for an agent with `interface`."""
        return {}

    def read_gymnasium_outcomes(self, infos: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
        """Return the outcomes in a matching Gymnasium environment's `infos`, which are each episode's last."""
        return {}

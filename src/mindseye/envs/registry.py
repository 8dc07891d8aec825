"""Finding an environment's definition by name, and creating environments through it."""

import importlib
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import gymnasium

from mindseye.config.settings import EnvSettings
from mindseye.envs.agent_interface import AgentInterface
from mindseye.envs.batched_env import BatchedEnv
from mindseye.envs.definition import EnvDefinition
from mindseye.envs.env_config import EnvConfig

if TYPE_CHECKING:
    import torch

    from mindseye.envs.cuda import CudaSimulator

EXTERNAL_NAME = "Gymnasium"
"""The name of the definition that serves every environment that is not built in."""


@cache
def load_definitions() -> dict[str, EnvDefinition]:
    """Return the `DEFINITION` of each `mindseye/envs/*/definition.py`, by its name."""
    directories = sorted(path.parent.name for path in Path(__file__).parent.glob("*/definition.py"))
    modules = [importlib.import_module(f"{__package__}.{directory}.definition") for directory in directories]
    return {module.DEFINITION.name: module.DEFINITION for module in modules}


def get_built_in_names() -> list[str]:
    return [name for name in load_definitions() if name != EXTERNAL_NAME]


def get_definition(env_name: str) -> EnvDefinition:
    """Return the built-in definition with this name, or else the one for any Gymnasium id or factory."""
    definitions = load_definitions()
    return definitions.get(env_name) or definitions[EXTERNAL_NAME]


def find_matching_definition(env_name: str) -> EnvDefinition:
    """Return the built-in definition whose rules the Gymnasium id `env_name` has, or else `get_definition`'s."""
    matches = (each for each in load_definitions().values() if each.matches_gymnasium_id(env_name))
    return next(matches, get_definition(env_name))


def register_gymnasium_envs() -> None:
    """Register each built-in environment's Gymnasium id. This imports no simulator."""
    for definition in load_definitions().values():
        if definition.gymnasium_spec:
            gymnasium.register(**definition.gymnasium_spec._asdict())


def build_interface(env_config: EnvConfig, settings: EnvSettings) -> AgentInterface:
    """Return the interface of a new agent in `env_config`."""
    return get_definition(env_config.env).build_interface(env_config, settings)


def create_batched_env(env_config: EnvConfig, interface: AgentInterface) -> BatchedEnv:
    """Create the environment. Raises `MindseyeError` if it is unknown, or does not match `interface`."""
    return get_definition(env_config.env).create_env_for_agent(env_config, interface)


def create_cuda_simulator(env_config: EnvConfig, interface: AgentInterface, device: torch.device) -> CudaSimulator:
    """Create the environment on `device`. It must have CUDA kernels, and numba-cuda must be installed."""
    return get_definition(env_config.env).create_cuda_simulator(create_batched_env(env_config, interface), device)


def describe_env(env_config: EnvConfig, interface: AgentInterface, env: BatchedEnv) -> str:
    """Return one line with the pixel source, the frame shape, the action space and the step limit."""
    limit = f"at most {env.max_steps:,} steps"
    if not getattr(env, "declares_step_limit", True):
        limit = f"no declared step limit, so episodes are cut at {env.max_steps:,} steps"
    pixels, actions = interface.describe_pixels(), interface.describe_actions()
    return f"{env_config.env}: pixels from {pixels}; actions {actions}; {limit}"

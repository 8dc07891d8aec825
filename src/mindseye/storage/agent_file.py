"""An agent as one self-describing file."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import nn

from mindseye.config.settings import FRAME_SIZE, Architecture
from mindseye.conversion import convert_path
from mindseye.envs.agent_interface import AgentInterface
from mindseye.envs.env_config import EnvConfig
from mindseye.errors import MindseyeError
from mindseye.models.agent import Agent
from mindseye.models.vision import VisionFactory
from mindseye.storage.files import Tree, pack_tree, unpack_tree_with_version
from mindseye.storage.migrations import migrate_agent_tree
from mindseye.storage.run_directory import AGENT_FILE, RunDirectory
from mindseye.storage.shipped import SHIPPED_AGENTS

_MAX_BYTES = 2**30
_SECTIONS: dict[str, Any] = {"task": EnvConfig, "interface": AgentInterface, "architecture": Architecture}


def get_weight_arrays(module: nn.Module) -> dict[str, np.ndarray]:
    return {name: tensor.numpy(force=True).copy() for name, tensor in module.state_dict().items()}


def load_weight_arrays(module: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    module.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})


def pack_agent(agent: Agent) -> bytes:
    """Return the content of an agent file."""
    description = {"task": agent.env_config, "interface": agent.interface, "architecture": agent.architecture}
    return pack_tree("agent", msgspec.to_builtins(description) | {"weights": get_weight_arrays(agent)})


def _check_keys(tree: Tree, file_format: int, source: object) -> None:
    """A key that is missing from format 1 was added later, and its default is what that agent was trained with."""
    for section, section_class in _SECTIONS.items():
        expected, actual = {field.name for field in fields(section_class)}, set(tree[section])
        if unknown := actual - expected:
            raise MindseyeError(f"{source} has unknown {section} keys {sorted(unknown)}; upgrade mindseye")
        if file_format > 1 and (missing := expected - actual):
            raise MindseyeError(f"{source} lacks the {section} keys {sorted(missing)}")


def unpack_agent(data: bytes, source: object = "the agent", vision_model: VisionFactory | None = None) -> Agent:
    """Return the agent in `data`. Raises `MindseyeError`, which names `source`, if it is damaged or invalid."""
    tree, file_format = unpack_tree_with_version("agent", data, source)
    try:
        tree = migrate_agent_tree(tree, file_format)
        _check_keys(tree, file_format, source)
        env_config = msgspec.convert(tree["task"], EnvConfig)
        if ":" in env_config.env:  # Gymnasium would import the module before the colon.
            raise MindseyeError(f"{source} names a module in its environment, {env_config.env!r}")
        interface = msgspec.convert(tree["interface"], AgentInterface)
        if interface.frame_size != FRAME_SIZE:
            raise MindseyeError(f"{source} has frame_size {interface.frame_size}; expected {FRAME_SIZE}")
        architecture = msgspec.convert(tree["architecture"], Architecture)
        # On the meta device nothing is allocated, whatever sizes the file claims, and nothing is initialized.
        with torch.device("meta"):
            agent = Agent(env_config, interface, architecture, vision_model)
        if vision_model:  # Its encoder may hold tensors that are not in its state dict.
            with torch.random.fork_rng(devices=[]):
                agent.encoder = vision_model(architecture.latents).encoder.eval()
        tensors = {name: torch.tensor(array, dtype=torch.float32) for name, array in tree["weights"].items()}
        agent.load_state_dict(tensors, assign=True)
    except (msgspec.ValidationError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise MindseyeError(f"{source} is not a valid agent: {' '.join(str(error).split())[:200]}") from None
    agent.encoder.to(memory_format=torch.channels_last)
    agent.reset()
    return agent


def load_agent(source: str | Path, vision_model: VisionFactory | None = None) -> Agent:
    """Load a run directory's agent, an agent file, or else the shipped agent named `source`."""
    path = convert_path("agent", source)
    if not path.exists():
        path = SHIPPED_AGENTS.get(str(source), path)
    if path.is_dir():
        RunDirectory(path).read_manifest()
        path /= AGENT_FILE
        if not path.exists():
            raise MindseyeError(f"{source} has no agent yet; run the same train command again to resume")
    elif not path.is_file():
        raise MindseyeError(
            f"no run directory or agent file at {source}; the shipped agents are {', '.join(SHIPPED_AGENTS)}"
        )
    if path.stat().st_size > _MAX_BYTES:
        raise MindseyeError(f"{path} is over 1 GiB, too large for an agent file")
    return unpack_agent(path.read_bytes(), path, vision_model)

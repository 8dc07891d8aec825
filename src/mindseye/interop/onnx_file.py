"""An agent as one ONNX file: frame and state in, action and state out."""

import logging
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from mindseye.envs.agent_interface import compute_area_means
from mindseye.errors import import_optional
from mindseye.models.agent import Agent, AgentState
from mindseye.models.noise import Noise
from mindseye.storage.files import open_atomic_path


class _ZeroNoise(Noise):
    """The file holds no randomness: a sample becomes its most probable Gaussian's mean."""

    def normal(self, *shape: int) -> Tensor:
        return torch.zeros(1, *shape)

    gumbel = normal


def _create_constant(values: object) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


class _AgentStep(nn.Module):
    """`Agent.act` as a function. The state is `AgentState.get_tensors`, then the frames since the last decision."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.agent = agent
        self.state_sizes = [tensor.shape[1] for tensor in agent.create_state(np.zeros(1)).get_tensors()] + [1]

    def forward(self, frame: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        agent, interface = self.agent, self.agent.interface
        noise = _ZeroNoise(torch.zeros(1))
        *tensors, frame_count = state[None].split(self.state_sizes, 1)
        means = compute_area_means(frame[: interface.rows].float(), interface.frame_size, _create_constant)
        latents = agent.encode_batches([(means + 0.5).floor()[None]], noise)
        decided = agent.compute_action(latents, AgentState._make([*tensors, noise, None, None]), agent.weights[None])
        next_state = torch.where(frame_count == 0, torch.cat(decided.get_tensors(), 1), state[None, :-1])
        env_action = interface.to_env_actions(next_state[0].split(self.state_sizes[:-1])[2], _create_constant)
        next_frame_count = (frame_count + 1) % agent.architecture.repeat
        return interface.to_gymnasium_values(env_action, _create_constant), torch.cat(
            [next_state, next_frame_count], 1
        )[0]


def export_onnx(agent: Agent, path: Path) -> None:
    """Write `agent` to `path`. Raises `MindseyeError` if the onnx extra is not installed."""
    import_optional("onnxscript", "onnx")
    agent.architecture = replace(agent.architecture, bfloat16=False)
    module = _AgentStep(agent).eval()
    example = torch.zeros(agent.interface.rgb_shape, dtype=torch.uint8), torch.zeros(sum(module.state_sizes))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            module, example, input_names=["frame", "state"], output_names=["action", "next_state"], verbose=False
        )
    assert program
    for node in program.model.graph:
        node.metadata_props.clear()  # They hold the paths of the source files.
    with open_atomic_path(path) as partial_path:
        program.save(partial_path, external_data=False)

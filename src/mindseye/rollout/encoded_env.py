"""Environments whose observations are the agent's latents, on the host or on a GPU."""

from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from mindseye.envs.batched_env import BatchedEnv, StepResult
from mindseye.models.agent import Agent, AgentState
from mindseye.models.noise import Noise

if TYPE_CHECKING:
    from mindseye.envs.cuda import CudaSimulator

_get_host_constant = cache(np.array)


@cache
def _get_device_constant(values: Any, device: torch.device) -> Tensor:
    """Cached, because a CUDA graph cannot capture a copy from the host."""
    return torch.tensor(values, dtype=torch.float64).to(device)


class EncodedEnv:
    """A `LatentEnv` over a `BatchedEnv`, for an agent on the CPU. Frames are rendered at the encoder's input size."""

    def __init__(self, batched_env: BatchedEnv, agent: Agent) -> None:
        self.batched_env = batched_env
        self._agent = agent
        self._frame_size = agent.architecture.encoder_size
        self._batch_size = agent.encoder.batch_size
        self.max_decisions = -(-batched_env.max_steps // agent.architecture.repeat)

    def reset(self, seeds: np.ndarray) -> AgentState:
        self.batched_env.reset(seeds)
        return self._agent.create_state(seeds)

    def render_frames(self, env_indices: np.ndarray) -> np.ndarray:
        return self.batched_env.render_frames(env_indices, self._frame_size)

    def observe(self, env_indices: Tensor, active_mask: Tensor, noise: Noise) -> Tensor:
        indices = env_indices.numpy()
        size = self._batch_size
        batches = (self.render_frames(indices[start : start + size]) for start in range(0, len(indices), size))
        return self._agent.encode_batches(map(torch.from_numpy, batches), noise)

    def apply_actions(self, env_indices: np.ndarray, env_actions: np.ndarray) -> StepResult:
        return self.batched_env.step(env_indices, env_actions, self._agent.architecture.repeat)

    def step(self, env_indices: Tensor, active_mask: Tensor, state: AgentState) -> tuple[Tensor, Tensor]:
        env_actions = self._agent.interface.to_env_actions(state.action.numpy(), _get_host_constant)
        rewards, ended_mask = self.apply_actions(env_indices.numpy(), env_actions)
        return torch.from_numpy(rewards), torch.from_numpy(ended_mask)

    def compute_timeout_penalty(self, env_indices: np.ndarray) -> np.ndarray:
        return self.batched_env.compute_timeout_penalty(env_indices)

    def get_terminated(self) -> np.ndarray:
        return self.batched_env.get_terminated()

    def get_outcomes(self) -> dict[str, np.ndarray]:
        return self.batched_env.get_outcomes()


class CudaEncodedEnv:
    """A `LatentEnv` over a `CudaSimulator`, for an agent on the same device."""

    def __init__(self, simulator: CudaSimulator, agent: Agent) -> None:
        self._simulator = simulator
        self._agent = agent
        self._get_constant = partial(_get_device_constant, device=agent.weights.device)
        self.max_decisions = -(-simulator.host.max_steps // agent.architecture.repeat)

    def reset(self, seeds: np.ndarray) -> AgentState:
        self._simulator.reset(seeds)
        return self._agent.create_state(seeds)

    def observe(self, env_indices: Tensor, active_mask: Tensor, noise: Noise) -> Tensor:
        frames = self._simulator.render_frames(active_mask, self._agent.architecture.encoder_size)
        return self._agent.encode_batches([frames], noise)

    def step(self, env_indices: Tensor, active_mask: Tensor, state: AgentState) -> tuple[Tensor, Tensor]:
        env_actions = self._agent.interface.to_env_actions(state.action.double(), self._get_constant)
        return self._simulator.step(env_actions, active_mask, self._agent.architecture.repeat)

    def compute_timeout_penalty(self, env_indices: np.ndarray) -> np.ndarray:
        return self._simulator.download_results().compute_timeout_penalty(env_indices)

    def get_terminated(self) -> np.ndarray:
        return self._simulator.download_results().get_terminated()

    def get_outcomes(self) -> dict[str, np.ndarray]:
        return self._simulator.download_results().get_outcomes()

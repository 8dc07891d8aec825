"""The vector environment's backend that steps and renders on a CUDA GPU."""

import numpy as np
import torch

from mindseye.envs.batched_env import StepResult, validate_actions
from mindseye.envs.cuda import convert_frames_to_grayscale
from mindseye.envs.gymnasium_adapter import GymnasiumAdapter


class CudaBackend:
    """A `Backend` whose state and frames stay on `device`.

    The host validates actions, generates episodes and computes infos, so each step synchronizes with the device.
    """

    def __init__(self, adapter: GymnasiumAdapter, device: torch.device) -> None:
        self._adapter = adapter
        self._device = device
        self._simulator = adapter.create_cuda_simulator(device)
        self._simulator.allocate()
        self._is_host_stale = False

    def _create_mask(self, env_indices: np.ndarray) -> torch.Tensor:
        mask = np.zeros(self._adapter.env_count, bool)
        mask[env_indices] = True
        return self.convert_output(mask)

    def step(self, env_indices: np.ndarray, actions: np.ndarray) -> StepResult:
        all_actions = np.zeros((self._adapter.env_count, actions.shape[1]))
        all_actions[env_indices] = validate_actions(actions, *actions.shape)
        rewards, done = self._simulator.step(
            self.convert_output(all_actions), self._create_mask(env_indices), self._adapter.action_repeat
        )
        self._simulator.download_state(self._adapter.info_state_names)
        self._is_host_stale = True
        return StepResult(rewards.numpy(force=True)[env_indices], done.numpy(force=True)[env_indices])

    def render_observations(self, env_indices: np.ndarray) -> torch.Tensor:
        adapter = self._adapter
        render = self._simulator.render_with_dashboard if adapter.has_dashboard else self._simulator.render_frames
        frames = render(self._create_mask(env_indices), adapter.frame_size)
        if len(env_indices) < adapter.env_count:
            frames = frames.index_select(0, self.convert_output(env_indices))
        return convert_frames_to_grayscale(frames) if adapter.grayscale else frames

    def convert_output(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)

    def upload_state(self, env_indices: np.ndarray) -> None:
        self._simulator.upload_state(env_indices)

    def download_state(self) -> None:
        if self._is_host_stale:
            self._simulator.download_state(self._adapter.state_names)
            self._is_host_stale = False

    def close(self) -> None:
        pass

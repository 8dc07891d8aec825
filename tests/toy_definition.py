"""A complete built-in environment in one file: move a dot to the center of the frame.

Copy it to `src/mindseye/envs/toy/definition.py`, and `mindseye train toy --out DIR` works with no other edit.
"""

import numpy as np

from mindseye.config.settings import FRAME_SIZE, EnvSettings
from mindseye.envs.agent_interface import AgentInterface
from mindseye.envs.batched_env import BatchedEnv, StepResult, validate_actions, validate_env_indices
from mindseye.envs.definition import EnvDefinition, ReportLabels
from mindseye.envs.env_config import EnvConfig

MAX_SPEED = 0.15
"""Distance per step along each axis. The frame spans -1 to 1."""
DOT_SIGMA = 0.5
"""The dot is a Gaussian with this standard deviation."""
TARGET_RADIUS = 0.25

DEFAULT_SETTINGS = {
    "vision": "vae",  # A GQN would need camera poses.
    "latents": 4,
    "replay_frames": 500,
    "vision_steps": 100,
    "vision_batch": 16,
    "memory_size": 0,  # One frame shows the whole state.
    "controller_input": "z",
    "repeat": 1,
    "patience": 0,
    "pool": 32,
    "population": 16,
    "generations": 20,
    "validation_episodes": 16,
    "test_episodes": 100,
}


class BatchedDotEnv(BatchedEnv):
    """The action is the dot's velocity. Each step that ends within `TARGET_RADIUS` of the center has reward 1."""

    steps_per_second = 15.0
    max_steps = 15
    batch_size = 64

    def reset(self, seeds: np.ndarray) -> None:
        # An episode must depend only on its seed, not on its index or on the rest of the batch.
        angles = np.array([np.random.default_rng(seed).uniform(0, 2 * np.pi) for seed in seeds])
        self._positions = 0.7 * np.column_stack([np.cos(angles), np.sin(angles)])
        self._step_counts = np.zeros(len(seeds), int)

    def step(self, env_indices: np.ndarray, actions: np.ndarray, repeat: int) -> StepResult:
        env_indices = validate_env_indices(env_indices, len(self._positions))
        actions = validate_actions(actions, len(env_indices), 2)
        rewards = np.zeros(len(env_indices))
        for _ in range(repeat):
            active_mask = self._step_counts[env_indices] < self.max_steps
            active_indices = env_indices[active_mask]
            positions = (self._positions[active_indices] + MAX_SPEED * actions[active_mask]).clip(-1, 1)
            self._positions[active_indices] = positions
            self._step_counts[active_indices] += 1
            rewards[active_mask] += np.linalg.norm(positions, axis=1) < TARGET_RADIUS
        return StepResult(rewards, self._step_counts[env_indices] >= self.max_steps)

    def render_frames(self, env_indices: np.ndarray, size: int) -> np.ndarray:
        offsets = np.linspace(-1, 1, size) - self._positions[env_indices, :, None]  # (episodes, 2, size)
        profiles = np.exp(-0.5 * (offsets / DOT_SIGMA) ** 2)
        brightness = 255 * profiles[:, 1, :, None] * profiles[:, 0, None, :]
        return brightness.astype(np.uint8)[..., None].repeat(3, axis=-1)

    def render_preview(self, env_index: int) -> np.ndarray:
        return self.render_frames(np.array([env_index]), 2 * FRAME_SIZE)[0]

    def get_poses(self, env_indices: np.ndarray) -> np.ndarray:
        return np.full((len(env_indices), 3), np.nan)  # There is no camera pose.

    def compute_timeout_penalty(self, env_indices: np.ndarray) -> np.ndarray:
        return np.zeros(len(env_indices))  # No reward is negative.

    def get_terminated(self) -> np.ndarray:
        return np.zeros(len(self._positions), bool)  # Only the time limit ends an episode.

    def get_outcomes(self) -> dict[str, np.ndarray]:
        return {"final_distance": np.linalg.norm(self._positions, axis=1)}


class ToyDefinition(EnvDefinition):
    name = "toy"
    default_settings = DEFAULT_SETTINGS
    outcome_formats = {"final_distance": "final distance {:.2f}"}  # noqa: RUF012
    report_labels = ReportLabels(action_names=("Horizontal velocity", "Vertical velocity"))

    def build_interface(self, env_config: EnvConfig, settings: EnvSettings) -> AgentInterface:
        return AgentInterface(
            observation_shape=(FRAME_SIZE, FRAME_SIZE, 3),
            rows=FRAME_SIZE,
            frame_size=FRAME_SIZE,
            action_matrix=((1, 0), (0, 1)),
            action_offset=(0, 0),
            action_low=(-1, -1),
            action_high=(1, 1),
            action_prior=(0, 0),
        )

    def create_env(self, env_config: EnvConfig) -> BatchedEnv:
        return BatchedDotEnv()


DEFINITION = ToyDefinition()

"""The definition of `maze`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mindseye.config.settings import FRAME_SIZE, EnvSettings, Settings, SettingValues
from mindseye.envs.agent_interface import AgentInterface
from mindseye.envs.batched_env import BatchedEnv
from mindseye.envs.definition import EnvDefinition, GymnasiumSpec, ReportLabels
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.maze.layout import load_shipped_layouts, read_layouts

if TYPE_CHECKING:
    import torch

    from mindseye.envs.cuda import CudaSimulator

DEFAULT_MAX_TURN = 150
"""In pixels per frame. The default agent and `mindseye/Maze-v0` share it."""
MAZE_TASK_DEFAULTS = {"repeat": 1, "view_span": 1, "hard_share": 0.0, "rest_stops_turn": True}
"""The defaults that `maze` and `dmlab` share."""
MAZE_CMAES_DEFAULTS = {
    "max_turn": 60,
    "turn_dead_zone": 0.02,
    "patience": 100,
    "rank_generations": 10**6,
    "weight_decay": 0.05,
    "sigma": 0.14,
    "pool_scale": 0.14,
    "controller_reads_reward": True,
    "read_unfrozen_memory": False,
    "memory_span": 375,
    "memory_updates": 14,
    "first_trials": 3,
    "min_sigma_share": 0.5,
}
"""The defaults that `maze` and `dmlab` share with CMA-ES."""
_CMAES_DEFAULTS: SettingValues = MAZE_CMAES_DEFAULTS | {
    "vision_steps": 6000,
    "reward_horizon": 96,
    "early_whitening": 8,
    "memory_generations": 130,
    "lenient_generations": 130,
    "population": 64,
    "trials": 12,
    "ramp_generations": 280,
    "generations": 310,
    "validate_every": 62,
}
# For a compact vision model that trains on sampled poses, with PPO.
_PPO_VISION_DEFAULTS = {"vision_optimizer": "muon", "vision_rate": 0.02, "vision_batch": 128, "vision_shards": 8}
_PPO_VISION_STEPS = {"default": 450, "best": 900}
MAZE_PPO_DEFAULTS = {
    "max_turn": DEFAULT_MAX_TURN,
    "turn_dead_zone": 0.0,
    "initial_turn": 0.8,
    "generated_share": 0.9,
    "value_scale": 4.0,
    "controller_input": "z",
    "time_horizon": 375,
    "policy_lstm_size": 64,
    "patience": 0,
    "memory_generations": 16,
    "memory_updates": 14,
    "generations": 420,
    "ppo_episodes": 128,
    "ppo_batch_size": 2048,
    "validate_every": 1000,
}
_OPTIMIZER_SETTINGS: Mapping[str, SettingValues] = {"cmaes": _CMAES_DEFAULTS, "ppo": MAZE_PPO_DEFAULTS}
_DEFAULTS: SettingValues = MAZE_TASK_DEFAULTS | {"optimizer": "ppo", "generated_share": 0.7}
_THESIS = {
    "latents": 64,
    "turn_dead_zone": 0.2,
    "memory_size": 0,
    "controller_input": "z",
    "first_trials": 16,
    "trials": 16,
    "generations": 1400,
}
_BEST = {"optimizer": "ppo", "generations": 600}
_PRESETS: Mapping[str, SettingValues] = {"thesis": _THESIS, "best": _BEST}
_OUTCOME_FORMATS = {"cells_visited": "{:.1f} cells visited"}


class MazeTaskDefinition(EnvDefinition):
    """What `maze` and `dmlab` share: the actions, the reward and the report's labels."""

    preset_settings = _PRESETS
    setting_names: tuple[str, ...] = ("max_turn", "turn_dead_zone", "rest_stops_turn", "initial_turn")
    samples_views = True
    outcome_formats = _OUTCOME_FORMATS
    report_labels = ReportLabels(
        action_names=("Turn", "Forward"),
        has_steering=True,
        thesis_references={
            "umap": "Figure 4.5",
            "query": "Video 4.2",
            "reconstruction": "Video 4.7",
            "play": "Video 4.8",
        },
    )

    def build_interface(self, env_config: EnvConfig, settings: EnvSettings) -> AgentInterface:
        return AgentInterface(
            observation_shape=(64, 64, 3),
            rows=64,
            frame_size=FRAME_SIZE,
            action_matrix=((settings.max_turn, 0), (0, 1)),
            action_offset=(0, 0),
            action_low=(-settings.max_turn, -1),
            action_high=(settings.max_turn, 1),
            action_prior=(settings.initial_turn, 1),
            dead_zone=(settings.turn_dead_zone, 0),
            rest_action=1 if settings.rest_stops_turn else None,
            gym_divisor=(settings.max_turn, 1),
        )

    def get_tuned_settings(self, preset: str, settings: Settings) -> SettingValues:
        if settings.optimizer != "ppo" or settings.vision == "custom" or settings.decoder != "compact":
            return {}
        values: dict[str, Any] = {"standardize_frames": settings.vision == "vae"}
        if settings.can_halve_frames and not settings.pool_channels:
            values["encoder_size"] = 32
        if preset in _PPO_VISION_STEPS and not (settings.trains_vision_online or settings.pool_channels):
            values |= _PPO_VISION_DEFAULTS | {"vision_steps": _PPO_VISION_STEPS[preset]}
        return values

    def compute_measures(self, outcomes: Mapping[str, np.ndarray]) -> dict[str, float]:
        return {"wall contacts": outcomes["wall_contacts"].mean(), "cells": outcomes["cells_visited"].mean()}


class MazeDefinition(MazeTaskDefinition):
    name = "maze"
    default_settings = _DEFAULTS
    optimizer_settings = _OPTIMIZER_SETTINGS
    setting_names = (*MazeTaskDefinition.setting_names, "generated_share")
    has_numba_kernels = has_cuda_kernels = True
    gymnasium_spec = GymnasiumSpec(
        "mindseye/Maze-v0",
        "mindseye.envs.maze.gymnasium_env:MazeEnv",
        "mindseye.envs.maze.gymnasium_env:MazeVectorEnv",
        max_episode_steps=375,
    )

    def create_env(self, env_config: EnvConfig) -> BatchedEnv:
        from mindseye.envs.maze.env import BatchedMazeEnv

        return BatchedMazeEnv(env_config.layouts, env_config.generated_share)

    def create_cuda_simulator(self, host_env: BatchedEnv, device: torch.device) -> CudaSimulator:
        from mindseye.envs.maze.cuda import CudaMazeSimulator

        return CudaMazeSimulator(host_env, device)

    def get_default_layouts(self) -> tuple[str, ...]:
        return load_shipped_layouts()

    def read_layouts(self, env_name: str, paths: Sequence[Path]) -> tuple[str, ...]:
        return read_layouts(list(paths))

    def compute_baselines(self, env_config: EnvConfig, seeds: np.ndarray) -> dict[str, dict[str, float]]:
        from mindseye.envs.maze.baselines import compute_baseline_scores
        from mindseye.envs.maze.env import BatchedMazeEnv

        return compute_baseline_scores(BatchedMazeEnv(env_config.layouts), seeds)

    def get_gymnasium_arguments(self, interface: AgentInterface) -> dict[str, Any]:
        return {"max_turn": interface.gym_divisor[0]} if interface.gym_divisor else {}


DEFINITION = MazeDefinition()

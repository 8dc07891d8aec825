"""The definition of `racing`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mindseye.config.settings import FRAME_SIZE, EnvSettings, Settings, SettingValues
from mindseye.envs.agent_interface import AgentInterface
from mindseye.envs.batched_env import BatchedEnv
from mindseye.envs.definition import EnvDefinition, GymnasiumSpec, ReportLabels
from mindseye.envs.env_config import EnvConfig

if TYPE_CHECKING:
    import torch

    from mindseye.envs.cuda import CudaSimulator

# For each value of `car_actions`: the matrix and offset that give steering, gas and brake, and the initial bias.
_ACTION_MAPPINGS = {
    # The steering limit is 0.4, a fast lap is mostly at full gas, and harder braking lowers the return.
    "scaled": (((0.45, 0), (0, 2), (0, -0.4)), (0, 0, 0), (0, 0.3)),
    "two": (((1, 0), (0, 1), (0, -1)), (0, 0, 0), (0, 0)),  # Eq. 2.2 and 2.3.
    "three": (((1, 0, 0), (0, 0.5, 0), (0, 0, 1)), (0, 0.5, 0), (0, 0, 0)),
}
_DEFAULTS: SettingValues = {"view_span": 2}
# What the default preset adds for a compact GQN that trains on sampled poses. A VAE scores worse with these.
_COMPACT_GQN_DEFAULTS = {
    "vision_optimizer": "muon",
    "vision_rate": 0.02,
    "vision_steps": 450,
    "vision_batch": 128,
    "vision_shards": 8,
    "sigma": 0.12,
    "ramp_generations": 140,
    "scout_every": 8,
    "validate_every": 124,
    "validation_episodes": 192,
}
_BEST = {
    "vision_steps": 6000,
    "memory_size": 32,
    "memory_generations": 56,
    "generations": 450,
    "population": 96,
    "trials": 8,
    "ramp_generations": 450,
    "rank_generations": 260,
    "min_sigma_share": 0.45,
    "scout_every": 8,
    "scout_episodes": 384,
    "average_share": 0.12,
    "validate_every": 50,
    "validation_episodes": 1536,
}
_PRESETS: Mapping[str, SettingValues] = {"best": _BEST, "dream": {"dream_reward_cap": 1.9}}
_OUTCOME_FORMATS = {"laps_finished": "{:.1%} of laps finished"}


class RacingDefinition(EnvDefinition):
    name = "racing"
    default_settings = _DEFAULTS
    preset_settings = _PRESETS
    setting_names = ("car_actions",)
    samples_views = has_numba_kernels = has_cuda_kernels = True
    gymnasium_spec = GymnasiumSpec(
        "mindseye/CarRacing-v0",
        "mindseye.envs.racing.gymnasium_env:CarRacingEnv",
        "mindseye.envs.racing.gymnasium_env:CarRacingVectorEnv",
        max_episode_steps=1000,
        reward_threshold=900,
    )
    outcome_formats = _OUTCOME_FORMATS
    report_labels = ReportLabels(
        action_names=("Steering", "Gas minus brake"),
        has_steering=True,
        thesis_references={
            "learning": "Figure 4.3",
            "rewards": "Figure 4.4",
            "actions": "Figure 4.1",
            "umap": "Figure 4.2",
            "query": "Video 4.1",
            "encoding": "Video 4.3",
            "play": "Video 4.4",
            "future": "Video 4.5",
            "hidden": "Video 4.6",
        },
    )

    def build_interface(self, env_config: EnvConfig, settings: EnvSettings) -> AgentInterface:
        matrix, offset, prior = _ACTION_MAPPINGS[settings.car_actions]
        return AgentInterface(
            observation_shape=(96, 96, 3),
            rows=84,
            frame_size=FRAME_SIZE,
            action_matrix=matrix,
            action_offset=offset,
            action_low=(-1, 0, 0),
            action_high=(1, 1, 1),
            action_prior=prior,
        )

    def create_env(self, env_config: EnvConfig) -> BatchedEnv:
        from mindseye.envs.racing.env import BatchedRacingEnv

        return BatchedRacingEnv()

    def create_cuda_simulator(self, host_env: BatchedEnv, device: torch.device) -> CudaSimulator:
        from mindseye.envs.racing.cuda import CudaRacingSimulator

        return CudaRacingSimulator(host_env, device)

    def get_tuned_settings(self, preset: str, settings: Settings) -> SettingValues:
        if preset != "default" or not settings.has_compact_gqn or settings.trains_vision_online:
            return {}
        return _COMPACT_GQN_DEFAULTS | ({"encoder_size": 32} if settings.can_halve_frames else {})

    def project_actions(self, interface: AgentInterface, agent_actions: np.ndarray) -> np.ndarray:
        return interface.to_env_actions(agent_actions) @ [(1, 0), (0, 1), (0, -1)]

    def compute_measures(self, outcomes: Mapping[str, np.ndarray]) -> dict[str, float]:
        lap_frame_counts = outcomes["frames"][outcomes["laps_finished"] > 0]
        return {"frames a lap": lap_frame_counts.mean() if len(lap_frame_counts) else np.nan}

    def matches_gymnasium_id(self, env_id: str) -> bool:
        return "CarRacing" in env_id

    def read_gymnasium_outcomes(self, infos: Sequence[Mapping[str, Any]]) -> dict[str, np.ndarray]:
        return {"laps_finished": np.array([float(info.get("lap_finished", False)) for info in infos])}


DEFINITION = RacingDefinition()

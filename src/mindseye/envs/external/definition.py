"""The definition that serves any Gymnasium id or factory."""

from mindseye.config.settings import EnvSettings, Settings, SettingValues
from mindseye.envs.agent_interface import AgentInterface
from mindseye.envs.batched_env import BatchedEnv
from mindseye.envs.definition import EnvDefinition
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.registry import EXTERNAL_NAME

# Such an environment is typically a hundred times slower than a built-in one, and its reward structure is unknown.
_DEFAULTS: SettingValues = {
    "vision": "vae",
    "render_fallback": False,
    "repeat": 1,
    "patience": 0,
    "hard_share": 0.0,
    "memory_generations": 16,
    "pool": 64,
    "pool_scale": 0.3,
    "sigma": 0.3,
    "population": 32,
    "ramp_generations": 60,
    "generations": 80,
    "validate_every": 20,
    "validation_episodes": 64,
    "test_episodes": 100,
    "shard_episodes": 8,
}


class ExternalDefinition(EnvDefinition):
    name = EXTERNAL_NAME
    default_settings = _DEFAULTS
    setting_names = ("observation_key", "render_fallback")
    accepts_arguments = True

    def build_interface(self, env_config: EnvConfig, settings: EnvSettings) -> AgentInterface:
        from mindseye.envs.external.env import build_external_interface

        return build_external_interface(env_config, settings.observation_key, settings.render_fallback)

    def create_env_for_agent(self, env_config: EnvConfig, interface: AgentInterface) -> BatchedEnv:
        from mindseye.envs.external.env import BatchedExternalEnv

        return BatchedExternalEnv(env_config, interface)

    def get_tuned_settings(self, preset: str, settings: Settings) -> SettingValues:
        return {"standardize_frames": True} if settings.vision == "vae" and preset != "thesis" else {}


DEFINITION = ExternalDefinition()

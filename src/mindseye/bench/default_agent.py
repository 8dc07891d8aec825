"""A trained agent of the default run's size, so that benchmarks time complete laps."""

from dataclasses import replace

from torch.nn import functional

from mindseye.envs.defaults import resolve_settings
from mindseye.models.agent import Agent
from mindseye.storage.agent_file import load_agent

DEFAULT_SETTINGS = resolve_settings("racing", "default", {})
_FIRST_KERNEL_KEY = "encoder.convolutions.0.weight"


def load_trained_agent() -> Agent:
    """Return `racing-gqn` with its first kernel pooled to the default `encoder_size`. Its memory is slightly larger."""
    shipped_agent = load_agent("racing-gqn")
    encoder_size = DEFAULT_SETTINGS.encoder_size
    agent = Agent(
        shipped_agent.env_config,
        shipped_agent.interface,
        replace(shipped_agent.architecture, encoder_size=encoder_size),
    )
    weights = shipped_agent.state_dict()
    pooling_factor = shipped_agent.architecture.encoder_size // encoder_size
    weights[_FIRST_KERNEL_KEY] = functional.avg_pool2d(weights[_FIRST_KERNEL_KEY], pooling_factor, divisor_override=1)
    agent.load_state_dict(weights)
    return agent

"""The presets that apply to every environment. An `EnvDefinition` can extend them and add its own."""

from collections.abc import Mapping

from mindseye.config.settings import SettingValues

_SMOKE = {
    "vision_steps": 500,
    "replay_frames": 2000,
    "memory_generations": 8,
    "memory_updates": 10,
    "generations": 12,
    "population": 24,
    "ppo_episodes": 16,
    "first_trials": 2,
    "trials": 2,
    "pool": 32,
    "scout_episodes": 16,
    "validate_every": 6,
    "validation_episodes": 16,
    "test_episodes": 32,
}

_DREAM = {
    "dream": True,
    "optimizer": "cmaes",
    "read_unfrozen_memory": True,
    "lenient_generations": 0,
    "memory_action": "current",
    "delta": 1,
    "memory_size": 96,
    "memory_hidden": 128,
    "memory_layers": 2,
    "memory_generations": 290,
    "memory_updates": 20,
    "memory_batch": 24,
    "memory_window": 64,
    "memory_noise": 0.1,
    "memory_unroll": 7,
    "memory_rate": 0.005,
    "reward_horizon": 4,
    "reward_weight": 0.3,
    "replay_episodes": 1024,
    "pool": 128,
    "population": 64,
    "generations": 290,
    "first_trials": 24,
    "trials": 64,
    "ramp_generations": 290,
    "early_whitening": 22,
    "min_sigma_share": 0.5,
    "rank_generations": 0,
    "hard_share": 0.0,
    "average_share": 0.15,
    "validate_every": 29,
    "validation_episodes": 128,
}

_THESIS = {
    "optimizer": "cmaes",
    "decoder": "thesis",
    "bfloat16": True,
    "whiten_latents": False,
    "memory_size": 256,
    "memory_hidden": 256,
    "predict_change": False,
    "delta": 1,
    "mixtures": 5,
    "memory_generations": 400,
    "memory_updates": 10,
    "memory_rate": 0.001,
    "reward_weight": 0.0,
    "controller_hidden": 16,
    "controller_reads_action": False,
    "car_actions": "two",
    "generations": 500,
    "population": 16,
    "first_trials": 12,
    "trials": 12,
    "pool_distribution": "cauchy",
    "pool_scale": 0.1,
    "sigma": 0.1,
    "validate_every": 25,
    "validation_episodes": 192,
    # Disable every feature of the search that the thesis lacks.
    **dict.fromkeys(("patience", "whitening_floor", "min_sigma_share", "rank_generations", "weight_decay"), 0),
    **dict.fromkeys(("hard_share", "average_share", "lenient_generations", "generated_share"), 0),
    **dict.fromkeys(("memory_span", "reward_horizon", "early_whitening"), 0),
    "rest_stops_turn": False,
    "controller_reads_reward": False,
    "read_unfrozen_memory": True,
}
_THESIS_VISION: dict[str, SettingValues] = {
    "gqn": {
        "latents": 64,
        "pool_channels": 64,
        "decoder_channels": 64,
        "inference_channels": 64,
        "decoder_grid": 16,
        "decoder_kernel": 5,
        "draw_steps": 8,
        "draw_latents": 32,
        "vision_steps": 100_000,
        "vision_batch": 36,
        "vision_rate": 0.0005,
        "first_pixel_sigma": 2.0,
        "pixel_sigma": 0.7,
    },
    "vae": {
        "latents": 32,
        "conv_channels": (32, 64, 128, 256),
        "conv_kernels": (4, 4, 4, 4),
        "conv_strides": (2, 2, 2, 2),
        "conv_padding": False,
        "encoder_hidden": 0,
        "sample_latents": True,
        "vision_steps": 100_000,
        "vision_batch": 100,
        "vision_rate": 0.0001,
        "first_pixel_sigma": 0.5**0.5,  # The loss is then the summed squared error plus the KL divergence.
        "pixel_sigma": 0.5**0.5,
    },
}

SHARED_PRESETS: Mapping[str, SettingValues] = {"default": {}, "smoke": _SMOKE, "dream": _DREAM, "thesis": _THESIS}
PRESET_DESCRIPTIONS: Mapping[str, str] = {
    "default": "Compact networks that train on a CPU",
    "smoke": "A short run of every stage, to test an installation",
    "dream": "Controller optimization in rollouts that the RNN simulates",
    "thesis": "The thesis' networks and hyperparameters; slow without a GPU",
    "best": "Longer training for the highest return",
}
"""One line for the help and the reference. An entry is optional for a preset that an environment adds."""


def get_shared_preset_values(preset: str, vision: object) -> dict[str, object]:
    """Return the settings that `preset` has in every environment, for the vision model named `vision`."""
    vision_values = _THESIS_VISION.get(str(vision).lower(), {}) if preset == "thesis" else {}
    return {**SHARED_PRESETS.get(preset, {}), **vision_values}

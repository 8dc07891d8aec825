"""The thesis' networks, and the variants that it compares."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from mindseye.envs.defaults import resolve_settings
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.racing.env import BatchedRacingEnv
from mindseye.models.draw import ThesisDraw
from mindseye.models.encoder import PoolEncoder
from mindseye.storage.run_directory import read_settings_file
from mindseye.training.factories import create_agent
from mindseye.training.vision_stage import VisionStage, build_vision

HA_SETTINGS = read_settings_file(Path(__file__).parents[1] / "examples/ha.toml")


def resolve_thesis_settings(env_name="racing", **overrides):
    return resolve_settings(env_name, "thesis", overrides)


def count_parameters(module, excluded_prefixes=()):
    return sum(weight.numel() for name, weight in module.named_parameters() if not name.startswith(excluded_prefixes))


def test_vae_parameter_counts_match_tables_3_1_and_3_2():
    vae = build_vision(resolve_thesis_settings(vision="vae"))
    assert (count_parameters(vae.encoder), count_parameters(vae.decoder)) == (755_744, 3_592_803)


@pytest.mark.parametrize(
    ("latents", "pose_size", "expected_counts"), [(32, 5, (72_352, 1_020_483)), (64, 4, (74_112, 1_218_883))]
)
def test_gqn_parameter_counts_match_tables_3_1_and_3_2(latents, pose_size, expected_counts):
    settings = resolve_thesis_settings(latents=latents)
    encoder = PoolEncoder(settings.pool_channels, latents, pose_size)
    decoder = ThesisDraw(settings, 64, pose_size)
    assert (count_parameters(encoder), count_parameters(decoder, ("inference", "read", "posterior"))) == expected_counts
    if pose_size == 5:
        assert count_parameters(decoder) == 2_248_579
    else:
        assert count_parameters(build_vision(resolve_thesis_settings())) == count_parameters(
            encoder
        ) + count_parameters(decoder)


def test_thesis_preset_has_published_search_settings():
    racing = resolve_thesis_settings()
    maze = resolve_thesis_settings("maze", vision="vae")
    assert (racing.memory_size, racing.mixtures, racing.controller_hidden, racing.patience) == (256, 5, 16, 0)
    assert (racing.population, racing.trials, racing.generations, racing.pool_distribution) == (16, 12, 500, "cauchy")
    assert (maze.memory_size, maze.latents, maze.first_trials, maze.trials, maze.generations) == (0, 64, 16, 16, 1400)


@pytest.mark.parametrize(
    ("overrides", "weight_count"),
    [
        ({}, 867),
        ({"controller_input": "z", "memory_size": 0}, 99),
        ({"controller_input": "z", "memory_size": 0, "controller_hidden": 40}, 1443),
    ],
)
def test_ha_config_gives_published_controller(overrides, weight_count):
    agent = create_agent(EnvConfig("racing"), resolve_thesis_settings(**HA_SETTINGS | overrides))
    assert agent.controller.size == weight_count
    assert agent.act(np.zeros((96, 96, 3), np.uint8)).tolist() == [0, 0.5, 0]  # Zero weights give half gas.


def test_pool_encoder_matches_tiled_pose_concatenation():
    torch.manual_seed(0)
    encoder = PoolEncoder(8, 6)
    frames = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
    poses = torch.randn(2, 4)
    features = encoder.first((frames.permute(0, 3, 1, 2) - 128.0) / 64).relu()
    features = encoder.halve(encoder.block(features).relu() + encoder.skip(features)).relu()
    features = torch.cat([features, poses[..., None, None].expand(2, 4, 16, 16)], 1)
    features = encoder.widen(encoder.posed_block(features).relu() + encoder.posed_skip(features)).relu()
    torch.testing.assert_close(encoder(frames, poses), encoder.output(features).relu().mean((2, 3)))


@pytest.mark.parametrize(("grid_size", "kernel_size"), [(16, 5), (8, 3), (4, 7), (8, 1)])
def test_tiled_query_matches_full_grid_convolution(grid_size, kernel_size):
    tiled_convolution = ThesisDraw(
        resolve_thesis_settings(decoder_grid=grid_size, decoder_kernel=kernel_size), 64
    ).generator_query
    query = torch.randn(2, 68)
    weight = torch.cat([part.weight for part in tiled_convolution.parts], 1)
    bias = sum(part.bias for part in tiled_convolution.parts)
    expected = functional.conv2d(
        query[..., None, None].expand(2, 68, grid_size, grid_size), weight, bias, padding=kernel_size // 2
    )
    torch.testing.assert_close(tiled_convolution(query), expected)


@pytest.mark.parametrize("memory_action", ["previous", "current"])
def test_acting_hidden_states_match_training_hidden_states(memory_action):
    agent = create_agent(EnvConfig("racing"), resolve_settings("racing", "default", {"memory_action": memory_action}))
    latents = torch.randn(6, 3, 32)
    weights = torch.randn(3, agent.controller.size)
    states = [agent.create_state(np.arange(3))]
    for step_latents in latents:
        states.append(agent.compute_action(step_latents, states[-1], weights))
    hidden, actions = (torch.stack([getattr(state, name) for state in states[1:]]) for name in ("hidden", "action"))
    torch.testing.assert_close(hidden, agent.memory.compute_hidden_states(latents, actions))
    # Ha's controller acts before its memory has read the frame.
    torch.testing.assert_close(states[-1].inputs[:, 32:56], hidden[-1 if memory_action == "previous" else -2])


def test_sampled_latents_follow_equation_3_4():
    settings = resolve_settings("racing", "default", {"vision": "vae", "sample_latents": True})
    agent = create_agent(EnvConfig("racing"), settings)
    frames = np.zeros((300, 64, 64, 3), np.uint8)
    mean, log_variance = agent.encoder(torch.from_numpy(frames[:1])).chunk(2, 1)
    standardized = (agent.encode_frames(frames) - mean) / (log_variance / 2).exp()
    assert abs(standardized.mean()) < 0.05 and abs(standardized.std() - 1) < 0.05


@pytest.mark.slow
def test_full_size_draw_decoder_learns():
    settings = resolve_thesis_settings(
        vision_steps=240, vision_batch=6, vision_rate=0.001, context_views=1, first_pixel_sigma=0.15, pixel_sigma=0.15
    )
    frames, poses = map(torch.from_numpy, BatchedRacingEnv().sample_views(np.random.default_rng(10**9), 48, 2, 64))
    with ThreadPoolExecutor(2) as executor:
        stage = VisionStage(settings, BatchedRacingEnv(), executor)
        while stage.completed_steps < stage.total_steps:
            stage.run_iteration()
    with torch.no_grad():
        error, kl = stage.model(frames, poses, torch.Generator().manual_seed(0))
    targets = frames[:, -1] / 255
    mean_image_error = ((targets - targets.mean(0)) ** 2).sum()
    errors = [255 * (each / targets.numel()).sqrt() for each in (error, mean_image_error)]
    print("RMSE {:.1f} of 255; mean image RMSE {:.1f}".format(*errors), f"KL {kl / len(frames):.1f}")
    # Including the KL term, the loss on held-out views is below the mean image's.
    assert error + 2 * settings.pixel_sigma**2 * kl < 0.9 * mean_image_error

import math

import numpy as np
import pytest
import torch
from torch import distributions

from mindseye.config.settings import create_settings
from mindseye.envs.agent_interface import resize_by_area
from mindseye.envs.defaults import resolve_settings
from mindseye.envs.env_config import EnvConfig
from mindseye.models.controller import Controller
from mindseye.models.draw import compute_gaussian_kl
from mindseye.models.gqn import compute_relative_poses
from mindseye.models.memory import Mixture
from mindseye.models.noise import Noise
from mindseye.models.pixels import to_frames, to_patches
from mindseye.models.vae import sample_latents
from mindseye.optimizers.search_space import SearchSpace, compute_whitening_basis
from mindseye.optimizers.stopping import add_stopping_variants
from mindseye.training.factories import create_agent
from mindseye.training.vision_stage import build_vision


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


def sample_frames(*shape):
    return torch.randint(256, (*shape, 64, 64, 3), dtype=torch.uint8)


def test_kl_matches_torch_distributions():
    mean, prior_mean = torch.randn(2, 50)
    sigma, prior_sigma = torch.rand(2, 50) + 0.1
    expected = distributions.kl_divergence(
        distributions.Normal(mean, sigma), distributions.Normal(prior_mean, prior_sigma)
    )
    torch.testing.assert_close(compute_gaussian_kl(mean, sigma, prior_mean, prior_sigma), expected)


def test_mixture_loss_and_mean_match_torch_distributions():
    mixture = Mixture(torch.randn(7, 5, 3), torch.randn(7, 5, 3), torch.rand(7, 5, 3) + 0.1)
    target = torch.randn(7, 3)
    logits, means, sigmas = (part.mT for part in mixture)
    expected = distributions.MixtureSameFamily(
        distributions.Categorical(logits=logits), distributions.Normal(means, sigmas)
    )
    torch.testing.assert_close(mixture.compute_loss(target), -expected.log_prob(target))
    torch.testing.assert_close(mixture.mean(), expected.mean)


@pytest.mark.parametrize(("temperature", "fraction"), [(1, 0.75), (0.5, 0.9)])
def test_temperature_scales_mixture_weights_and_variances(temperature, fraction):
    columns = torch.tensor([[0, math.log(3)], [-50, 50], [2, 2]])[..., None][:, None].expand(3, 200, 2, 100)
    samples = Mixture(*columns).sample(temperature, Noise(torch.arange(200)))
    assert (samples > 0).float().mean() == pytest.approx(fraction, abs=0.01)
    assert samples[samples > 0].std() == pytest.approx(2 * math.sqrt(temperature), rel=0.03)


def test_episode_noise_is_independent_and_batch_invariant():
    """If episodes shared their noise, the memory could overfit to it."""
    batch_noise = Noise(torch.arange(50))
    single_noise = Noise(torch.arange(50)).select(torch.tensor([7]))
    samples = torch.stack([batch_noise.normal(32) for _ in range(100)], 1)
    assert torch.equal(samples[7], torch.cat([single_noise.normal(32) for _ in range(100)]))
    for independent_rows in (samples.flatten(1), samples.transpose(0, 1).flatten(1)):
        assert independent_rows.corrcoef().triu(1).abs().max() < 0.12


def test_relative_poses_are_invariant_to_rigid_transforms():
    poses = torch.randn(20, 4, 3, dtype=torch.float64)
    rotation = 3.0  # This wraps some headings around pi.
    positions = torch.view_as_complex(poses[..., :2].contiguous()) * np.exp(1j * rotation) + (5 - 2j)
    headings = (poses[..., 2] + rotation + math.pi) % (2 * math.pi) - math.pi
    transformed_poses = torch.stack([positions.real, positions.imag, headings], -1)
    torch.testing.assert_close(compute_relative_poses(transformed_poses, 3), compute_relative_poses(poses, 3))
    torch.testing.assert_close(compute_relative_poses(poses, 1)[:, 0], torch.tensor([0.0, 0, 0, 1]).expand(20, 4))


def test_patches_round_trip_to_frames():
    frames = sample_frames(2)
    patches = to_patches(frames, 8)
    assert torch.equal(to_frames(patches), frames)
    torch.testing.assert_close(patches[1, :, 2, 3], frames[1, 16:24, 24:32].flatten() / 255 - 0.5)


@pytest.mark.parametrize("draw_steps", [1, 3])
def test_gqn_is_invariant_to_view_order_and_has_gradients_for_all_parameters(draw_steps):
    gqn = build_vision(create_settings({"draw_steps": draw_steps}))
    frames = sample_frames(2, 4)
    poses = torch.randn(2, 4, 3)
    order = [2, 0, 1, 3]
    error, kl = gqn(frames, poses, torch.Generator().manual_seed(1))
    shuffled = gqn(frames[:, order], poses[:, order], torch.Generator().manual_seed(1))
    torch.testing.assert_close(shuffled, (error, kl))
    assert all(gradient.any() for gradient in torch.autograd.grad(error + kl, list(gqn.parameters())))
    assert gqn.imagine(frames[:, :3], poses, torch.Generator()).shape == (2, 64, 64, 3)


def test_whitening_decorrelates_latents():
    encoder = build_vision(create_settings({})).encoder
    frames = sample_frames(300)
    encoder.fit_whitening([frames])
    covariance = encoder.encode(frames).T.cov()
    torch.testing.assert_close(covariance, covariance.diag().diag(), atol=1e-3, rtol=0)
    assert covariance.max().item() == pytest.approx(1 / 1.1, abs=1e-3)


def test_whitening_does_not_amplify_noise_of_unused_vae_latents():
    encoder = build_vision(create_settings({"vision": "vae", "latents": 8})).encoder
    frames = sample_frames(300)
    with torch.no_grad():  # Two latents encode the frame, and six equal the prior.
        encoder.output.weight[:2] /= encoder(frames)[:, :2].std(0)[:, None]
        encoder.output.weight[2:] = 0
        encoder.output.bias[2:] = 0
        encoder.output.bias[8:10] = -8
    encoder.fit_whitening([frames], sampled=True)
    mean, log_variance = encoder(frames).detach().chunk(2, 1)
    sample = sample_latents(mean, log_variance, torch.randn(mean.shape, generator=torch.Generator().manual_seed(0)))
    assert (encoder.whiten(sample) - encoder.whiten(mean)).var(0).sum() < 0.05 * encoder.whiten(mean).var(0).sum()
    torch.testing.assert_close(encoder.unwhiten(encoder.whiten(sample)), sample, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("input_size", "hidden_size", "parameter_count"), [(32, 0, 66), (32, 16, 562), (64, 16, 1074)])
def test_controller_matches_torch_layers(input_size, hidden_size, parameter_count):
    sizes = [(input_size, hidden_size), (hidden_size, 2)] if hidden_size else [(input_size, 2)]
    networks = [
        torch.nn.Sequential(*(layer for pair in sizes for layer in (torch.nn.Linear(*pair), torch.nn.Tanh())))
        for _ in range(3)
    ]
    weights = torch.stack([torch.nn.utils.parameters_to_vector(network.parameters()) for network in networks])
    controller = Controller(input_size, hidden_size, 2)
    values = torch.randn(3, input_size)
    assert controller.size == parameter_count
    expected = torch.stack([network(row) for network, row in zip(networks, values, strict=True)])
    torch.testing.assert_close(controller(weights, values), expected)


def test_area_resize_matches_block_average_of_upsampled_image():
    image = np.random.default_rng(0).integers(256, size=(84, 96, 3), dtype=np.uint8)
    expected = image.repeat(16, 0).repeat(2, 1).reshape(64, 21, 64, 3, 3).mean((1, 3))
    assert np.abs(resize_by_area(image, 64) - expected).max() <= 0.501


def test_whitened_steps_have_equal_power_and_preserve_scale():
    rng = np.random.default_rng(0)
    controller = Controller(3, 0, 2)
    inputs = np.column_stack([rng.normal(0.5, [1, 0.1, 0.01], (1000, 3)), np.ones(1000)])
    space = SearchSpace(np.zeros(controller.size), compute_whitening_basis(inputs.T @ inputs, 1e-9))
    activation_changes = (
        space.to_weights(controller, np.eye(controller.size))[:, controller.get_first_layer_indices()] @ inputs.T
    )
    power = (activation_changes**2).sum(1).mean(1)
    np.testing.assert_allclose(power, (inputs**2).mean(), rtol=1e-3)


def test_stopping_variants_move_while_reward_is_predicted_and_then_stay_stopped():
    agent = create_agent(EnvConfig("maze"), resolve_settings("maze", "default", {"optimizer": "cmaes"}))
    controllers = torch.from_numpy(add_stopping_variants(agent, np.ones(agent.controller.size, np.float32))[1:])
    state = agent.create_state(np.arange(len(controllers)))
    is_moving = []
    agent.memory.reward.weight.data.zero_()
    for predicted_reward in (1.0, 0.0, -2.0, -0.5):
        agent.memory.reward.bias.data.fill_(predicted_reward)
        state = agent.compute_action(torch.ones(len(controllers), 32), state, controllers)
        turn, forward = agent.interface.to_env_actions(state.action.numpy(force=True)).T
        is_moving.append(((turn != 0) | (forward > 0)).tolist())
    assert is_moving == [[True] * 6, [True] * 6, [False] * 6, [False] * 6]

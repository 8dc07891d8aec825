"""Each model and optimizer learns."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import mindseye
from mindseye import MindseyeError
from mindseye.config.seeds import FIRST_TEST_SEED
from mindseye.config.settings import create_settings
from mindseye.envs.racing.env import BatchedRacingEnv
from mindseye.models.memory import Memory
from mindseye.models.seeding import build_seeded_module
from mindseye.optimizers import muon
from mindseye.optimizers.adam import AdamOptimizer
from mindseye.optimizers.evolution_strategy import EvolutionStrategy
from mindseye.optimizers.fitness import compute_fitness
from mindseye.rollout.encoded_env import EncodedEnv
from mindseye.rollout.loop import run_rollout
from mindseye.rollout.results import Trajectory
from mindseye.storage.agent_file import load_weight_arrays
from mindseye.storage.run_directory import RunDirectory
from mindseye.training.memory_trainer import MemoryTrainer, compute_memory_loss, compute_prediction_errors
from mindseye.training.vision_stage import VisionStage, build_vision

TEST_SEEDS = FIRST_TEST_SEED + np.arange(16)


def compute_mse(images, targets):
    return ((images.float() - targets.float()) ** 2).mean().item()


def sample_held_out_views(view_count):
    return map(torch.from_numpy, BatchedRacingEnv().sample_views(np.random.default_rng(10**9), 256, view_count, 64))


@pytest.mark.parametrize("rng", [None, torch.Generator().manual_seed(0)], ids=["prior's mean", "prior's sample"])
def test_gqn_predicts_held_out_view_from_prior(smoke_run, rng):
    run_directory = RunDirectory(smoke_run.run_directory)
    gqn = build_vision(run_directory.load_config()[1])
    load_weight_arrays(gqn, run_directory.load_checkpoint("vision")["state"]["weights"])
    frames, poses = sample_held_out_views(3)
    context = frames[:, :2]
    target = frames[:, 2]
    mirrored_poses = poses.clone()
    mirrored_poses[:, 2] = 2 * poses[:, :2].mean(1) - poses[:, 2]  # Mirror the query pose about the context's mean.

    error = compute_mse(gqn.imagine(context, poses, rng), target)
    assert error < 0.8 * compute_mse(target.float().mean(0), target)
    assert error < 0.9 * compute_mse(gqn.imagine(context, mirrored_poses, rng), target)


def test_vae_reconstructs_better_than_mean_image():
    with ThreadPoolExecutor(2) as executor:
        stage = VisionStage(create_settings({"vision": "vae", "vision_steps": 200}), BatchedRacingEnv(), executor)
        while stage.completed_steps < stage.total_steps:
            stage.run_iteration()
    frames = next(sample_held_out_views(1))[:, 0]

    reconstructions = stage.model.decode(stage.model.encoder.encode(frames))
    assert compute_mse(reconstructions, frames) < 0.7 * compute_mse(frames.float().mean(0), frames)


@pytest.fixture(scope="module")
def agent_and_trajectories(smoke_run):
    agent = mindseye.load(smoke_run.run_directory)
    controllers = np.tile(agent.weights.numpy(), (len(TEST_SEEDS), 1))
    return agent, run_rollout(
        agent, EncodedEnv(BatchedRacingEnv(), agent), controllers, TEST_SEEDS, 25, record=True
    ).trajectories


def test_memory_beats_last_latent_baseline_on_test_tracks(agent_and_trajectories):
    agent, trajectories = agent_and_trajectories
    errors = compute_prediction_errors(agent.memory, trajectories, agent.architecture.delta)
    assert errors["memory_error"] < 0.7 * errors["repeat_error"]


def test_mixture_memory_beats_last_latent_baseline(agent_and_trajectories):
    torch.manual_seed(0)
    settings = create_settings({"vision": "vae", "memory_generations": 1, "memory_updates": 200, "memory_batch": 4})
    memory = Memory(settings, 2)
    trajectories = agent_and_trajectories[1]
    trainer = MemoryTrainer(settings, memory)
    trainer.add_trajectories(trajectories[:12])
    trainer.train_generation(0)
    errors = compute_prediction_errors(memory, trajectories[12:], settings.delta)
    assert errors["memory_error"] < 0.8 * errors["repeat_error"]


@pytest.mark.parametrize("vision", ["gqn", "vae"])
@pytest.mark.parametrize("length", [1, 20])
def test_constant_latents_give_finite_memory_loss(vision, length):
    settings = create_settings({"vision": vision, "memory_generations": 1, "memory_updates": 100, "memory_batch": 1})
    memory = Memory(settings, 2)
    trajectories = [Trajectory(np.ones((length, 32)), np.zeros((length, 2)), np.zeros(length))]
    trainer = MemoryTrainer(settings, memory)
    trainer.add_trajectories(trajectories)
    trainer.train_generation(0)
    assert compute_memory_loss(memory, trajectories, settings, np.random.default_rng(0)).isfinite()


def test_smoke_run_beats_random_policy(smoke_run):
    env = BatchedRacingEnv()
    rng = np.random.default_rng(0)
    env.reset(TEST_SEEDS)
    env_indices = np.arange(len(TEST_SEEDS))
    returns = np.zeros(len(TEST_SEEDS))
    while len(env_indices):
        # No brake, which makes it a stronger baseline than sampling the action space.
        rewards, done = env.step(env_indices, rng.uniform([-1, 0, 0], [1, 1, 0], (len(env_indices), 3)), 2)
        returns[env_indices] += rewards
        env_indices = env_indices[~done]
    assert json.loads((smoke_run.run_directory / "score.json").read_text())["mean"] > returns.mean() + 200


def create_strategy(parameter_count, population):
    return EvolutionStrategy(
        parameter_count, create_settings({"population": population, "sigma": 0.5, "min_sigma_share": 0}), 0
    )


def test_smallest_population_converges_without_side_effects(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.random.seed(1)
    strategy = create_strategy(5, 4)
    for _ in range(100):
        candidates = strategy.ask()
        strategy.tell(candidates, -((candidates - 1) ** 2).sum(1))
    np.testing.assert_allclose(strategy.compute_average_mean(1), 1, atol=0.05)
    assert np.random.random() == np.random.RandomState(1).random()
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("error")
def test_large_search_emits_no_warning():
    strategy = create_strategy(400, 8)
    for _ in range(6):
        candidates = strategy.ask()
        strategy.tell(candidates, candidates[:, 0])
    assert strategy.compute_average_mean(1)[0] > 0


def test_search_continues_with_tied_fitness():
    strategy = create_strategy(5, 8)
    for _ in range(30):
        strategy.tell(strategy.ask(), np.zeros(8))
    assert np.isfinite(strategy.ask()).all() and strategy.sigma > 0


def test_fitness_ranks_returns_penalizes_weights_and_rejects_nan():
    returns = np.array([[930, 930, 100], [920, 920, 920], [920, 920, 920.0]])
    weights = np.array([[1], [3], [-2]])
    assert compute_fitness(returns, weights, create_settings({}), 0).argsort().tolist() == [1, 2, 0]
    unranked_fitness = compute_fitness(returns, weights, create_settings({"rank_generations": 5}), 5)
    assert unranked_fitness.argsort().tolist() == [0, 1, 2]
    with pytest.raises(MindseyeError, match="candidate 0 has return nan"):
        compute_fitness(returns * np.nan, weights, create_settings({}), 0)


def test_large_controller_allocates_no_covariance_matrix():
    strategy = create_strategy(100_000, 4)  # A full covariance matrix would take 80 GB.
    strategy.tell(strategy.ask(), np.arange(4.0))
    assert strategy.compute_average_mean(1).any()


def test_adam_optimizer_matches_pytorch_with_warmup_and_clipping():
    actual, expected = (build_seeded_module(lambda: torch.nn.Linear(5, 3), np.random.default_rng(0)) for _ in range(2))
    optimizer = AdamOptimizer("vision", actual, 0.1, 200, 8.0)
    reference_optimizer = torch.optim.Adam(expected.parameters())
    learning_rates = [0.0125, 0.0375, 0.0625, 0.0875, *(0.1 * (1 - (step + 0.5) / 200) for step in range(4, 12))]
    clipped = []
    for step, inputs in enumerate(torch.randn(12, 4, 5, generator=torch.Generator().manual_seed(0))):
        gradients = [optimizer.compute_gradients(actual(half).square().sum()) for half in inputs.chunk(2)]
        optimizer.apply_gradients(step, gradients)
        reference_optimizer.zero_grad()
        expected(inputs).square().sum().backward()
        clipped.append(torch.nn.utils.clip_grad_norm_(expected.parameters(), 8.0) > 8)
        reference_optimizer.param_groups[0]["lr"] = learning_rates[step]
        reference_optimizer.step()
    assert any(clipped) and not all(clipped)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


@pytest.mark.parametrize("shape", [(24, 40), (40, 24), (16, 4, 3, 3)])
def test_muon_update_matches_pytorch(shape):
    rng = torch.Generator().manual_seed(0)
    actual = torch.nn.Parameter(torch.zeros(shape))
    expected = torch.nn.Parameter(actual.detach().flatten(1).clone())
    momentum = torch.zeros(shape)
    options = {"momentum": muon.MOMENTUM, "ns_steps": muon.NEWTON_SCHULZ_STEPS, "adjust_lr_fn": "match_rms_adamw"}
    reference_optimizer = torch.optim.Muon([expected], lr=0.1, weight_decay=0, **options)
    for gradient in torch.randn(6, *shape, generator=rng):
        actual.grad = gradient
        expected.grad = gradient.flatten(1).clone()
        muon.apply_muon_update(actual, momentum, 0.1)
        reference_optimizer.step()
    assert (actual.flatten(1) - expected).norm() < 0.03 * expected.norm()  # PyTorch computes in bfloat16.

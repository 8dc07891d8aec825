"""API compatibility with CarRacing-v3, SyncVectorEnv and SB3's DummyVecEnv."""

import copy
import pickle
import tracemalloc
from operator import attrgetter

import gymnasium
import numpy as np
import pytest
from conftest import requires_box2d
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3 import PPO
from stable_baselines3.common import vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import mindseye
from mindseye.interop.latents import LatentObservation
from mindseye.interop.sb3 import BatchedVecEnv

RACING_ID = "mindseye/CarRacing-v0"
MAZE_ID = "mindseye/Maze-v0"
COPY_FUNCTIONS = {"deepcopy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))}


def find_missing_names(actual, expected):
    return {name for name in dir(expected) if not name.startswith("_") and not hasattr(actual, name)}


@requires_box2d
@pytest.mark.parametrize("seed", [0, 1])
def test_state_matches_car_racing_v3(seed):
    actual, expected = envs = [
        gymnasium.make(name, render_mode="state_pixels").unwrapped for name in (RACING_ID, "CarRacing-v3")
    ]
    for env in envs:
        env.reset(seed=seed)
    np.testing.assert_allclose(actual.track, expected.track, atol=1e-6)
    for _ in range(30):
        for name in ("reward", "prev_reward", "tile_visited_count", "t", "continuous", "lap_complete_percent"):
            assert getattr(actual, name) == pytest.approx(getattr(expected, name)), name
        observation, _ = (env.step(np.float32([0.05, 0.5, 0]))[0] for env in envs)
    names = "position.x", "position.y", "linearVelocity.length", "angle"
    np.testing.assert_allclose(*(attrgetter(*names, "angularVelocity")(env.car.hull) for env in envs), atol=0.02)
    for wheels in zip(actual.car.wheels, expected.car.wheels, strict=True):
        np.testing.assert_allclose(*map(attrgetter(*names, "omega", "phase", "gas", "joint.angle"), wheels), atol=0.05)
        assert bool(wheels[0].tiles) == bool(wheels[1].tiles)
    assert np.array_equal(actual.render(), observation) and expected.render().shape == observation.shape
    # Only the state and colors of Box2D and pygame may be missing.
    assert find_missing_names(actual, expected) <= {
        *("bg_color", "clock", "contactListener_keepref", "fd_tile", "grass_color", "invisible_state_window", "isopen"),
        *("invisible_video_window", "new_lap", "road", "road_color", "road_poly", "screen", "start_alpha", "state"),
        *("surf", "verbose", "world"),
    }


@pytest.mark.parametrize("env_id", [RACING_ID, MAZE_ID])
def test_vector_env_matches_sync_vector_env(env_id):
    actual, expected = envs = [
        gymnasium.make_vec(env_id, 3, mode, render_mode="rgb_array") for mode in ("vector_entry_point", "sync")
    ]
    assert find_missing_names(actual, expected) <= {"copy", "env_fns", "envs", "observation_mode"}
    for env in envs:
        env.reset(seed=7)
        env.set_attr("difficulty", [1, 2, 3])
        env.set_attr("scale", lambda value: 2 * value)
    assert actual.np_random_seed == expected.np_random_seed == (7, 8, 9)
    assert [rng.random() for rng in actual.np_random] == [rng.random() for rng in expected.np_random]
    for attribute in ("render_mode", "difficulty", "action_space", "observation_space", "np_random_seed"):
        assert actual.get_attr(attribute) == expected.get_attr(attribute)
    assert actual.call("scale", 4) == expected.call("scale", 4)
    assert data_equivalence(actual.call("render"), expected.call("render"))
    assert data_equivalence(actual.render(), expected.render())
    if env_id == RACING_ID:
        assert actual.get_attr("track") == expected.get_attr("track")
    for env in envs:
        with pytest.raises(AttributeError):
            env.get_attr("absent")
        env.close()
        assert env.closed


@pytest.mark.parametrize("copy_env", COPY_FUNCTIONS.values(), ids=COPY_FUNCTIONS)
@pytest.mark.parametrize(
    "env_factory",
    [
        lambda: gymnasium.make(RACING_ID),
        lambda: gymnasium.make(MAZE_ID),
        lambda: gymnasium.make_vec(RACING_ID, 12, num_threads=2),
        lambda: gymnasium.make_vec(MAZE_ID, 12, num_threads=2, generated=True),
        lambda: LatentObservation(gymnasium.make(RACING_ID), mindseye.load("racing-gqn")),
    ],
)
def test_copied_env_matches_original(env_factory, copy_env):
    original = env_factory()
    original.reset(seed=0)
    original.action_space.seed(0)
    actions = [original.action_space.sample() for _ in range(10)]
    original.step(actions[0])
    duplicate = copy_env(original)
    assert data_equivalence(*([*map(env.step, actions), env.reset()] for env in (original, duplicate)), exact=True)


def test_latent_wrapper_is_rebuilt_from_its_spec():
    env = LatentObservation(gymnasium.make(RACING_ID), mindseye.load("racing-gqn"))
    assert data_equivalence(gymnasium.make(env.spec).reset(seed=0), env.reset(seed=0))


@pytest.mark.parametrize(
    "wrap_env",
    [
        lambda env: env,
        lambda env: vec_env.VecFrameStack(vec_env.VecTransposeImage(env), 2),
        lambda env: vec_env.VecCheckNan(vec_env.VecNormalize(env, norm_obs=False), raise_exception=True),
        *COPY_FUNCTIONS.values(),
    ],
)
def test_sb3_env_matches_dummy_vec_env(wrap_env):
    options = {"max_episode_steps": 4, "render_mode": "rgb_array"}
    expected = vec_env.DummyVecEnv([lambda: Monitor(gymnasium.make(RACING_ID, **options))] * 3)
    actual = BatchedVecEnv(RACING_ID, 3, **options)
    assert find_missing_names(actual, expected) <= {"buf_dones", "buf_infos", "buf_obs", "buf_rews", "envs", "keys"}
    actual, expected = envs = wrap_env(actual), wrap_env(expected)
    assert actual.seed(3) == expected.seed(3) and np.array_equal(actual.reset(), expected.reset())
    for _ in range(9):
        results = [env.step(np.float32([[0, 1, 0]] * 3)) for env in envs]
        for info in results[0][3] + results[1][3]:
            info.get("episode", {}).pop("t", None)
        np.testing.assert_equal(*results)
    for env in envs:
        env.set_attr("difficulty", 2, indices=1)
    for read_values in (
        lambda env: (env.get_attr("difficulty", 1), env.get_attr("reward"), env.has_attr("absent")),
        lambda env: (env.env_method("render", indices=[0, 2]), env.get_images(), env.render()),
        lambda env: env.env_is_wrapped(Monitor),
    ):
        np.testing.assert_equal(*map(read_values, envs))


def test_ppo_logs_episode_returns():
    env = BatchedVecEnv(RACING_ID, 2, max_episode_steps=8)
    model = PPO("CnnPolicy", env, n_steps=16, batch_size=32, n_epochs=1).learn(32)
    assert [episode["l"] for episode in model.ep_info_buffer] == [8] * 4
    assert evaluate_policy(model, model.get_env(), 2, return_episode_rewards=True)[1] == [8, 8]


def test_large_batch_does_not_copy_its_observation_bounds():
    gymnasium.make_vec(RACING_ID, 1)
    tracemalloc.start()
    env = gymnasium.make_vec(RACING_ID, 2048)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1.2 * env._adapter.batched_env.tracks.nbytes
    assert env.observation_space.contains(np.zeros((2048, 96, 96, 3), np.uint8))

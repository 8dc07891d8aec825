"""Public functions accept arrays, tensors, lists and NumPy scalars, and raise MindseyeError for invalid input."""

from functools import partial
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from conftest import MINIMAL_SETTINGS

import mindseye
from mindseye import MindseyeError
from mindseye.interop.latents import LatentObservation
from mindseye.interop.sb3 import BatchedVecEnv

RACING_ID = "mindseye/CarRacing-v0"
RNG = np.random.default_rng(0)
OBSERVATIONS = RNG.integers(256, size=(2, 96, 96, 3), dtype=np.uint8)
VIEWS = RNG.integers(256, size=(1, 2, 64, 64, 3), dtype=np.uint8)
LATENTS = RNG.standard_normal((2, 32), np.float32)
POSES = RNG.standard_normal((1, 3, 3), np.float32)
ACTIONS = np.float32([[0.25, 0.5, 0], [0, 0, 0.25]])


@pytest.fixture(scope="module")
def models(smoke_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("vae")
    mindseye.train("BrightHalf-v0", directory, workers=1, **MINIMAL_SETTINGS | {"latents": 32})
    agent = mindseye.load(smoke_run.run_directory)
    gqn = mindseye.load_vision(smoke_run.run_directory)
    return SimpleNamespace(agent=agent, gqn=gqn, vae=mindseye.load_vision(directory))


def act_once(models, observation):
    models.agent.reset()
    return models.agent.act(observation)


def step_once(env, action):
    env.reset(seed=0)
    return env.step(action)[:2]


def step_sb3(models, actions):
    env = BatchedVecEnv(RACING_ID, np.int64(2))
    env.seed(0)
    env.reset()
    return env.step(actions)[:2]


ARRAY_CALLS = {
    "action_type": (act_once, OBSERVATIONS[0]),
    "encode": (lambda models, value: models.agent.encode(observations=value), OBSERVATIONS),
    "predict latents": (lambda models, value: models.agent.predict(latents=value, actions=ACTIONS), LATENTS),
    "predict actions": (lambda models, value: models.agent.predict(LATENTS, value), ACTIONS),
    "interface.frame": (lambda models, value: models.agent.interface.frame(value), OBSERVATIONS[0]),
    "GQN decode": (lambda models, value: models.gqn.decode(latents=value), LATENTS),
    "VAE decode": (lambda models, value: models.vae.decode(value), LATENTS),
    "imagine frames": (lambda models, value: models.gqn.imagine(frames=value, poses=POSES), VIEWS),
    "imagine poses": (lambda models, value: models.gqn.imagine(VIEWS, value), POSES),
    "step": (lambda models, value: step_once(gymnasium.make(RACING_ID).unwrapped, value), ACTIONS[0]),
    "vector step": (lambda models, value: step_once(gymnasium.make_vec(RACING_ID, 2), value), ACTIONS),
    "SB3 step": (step_sb3, ACTIONS),
    "latent step": (
        lambda models, value: step_once(LatentObservation(gymnasium.make(RACING_ID).unwrapped, models.agent), value),
        ACTIONS[0],
    ),
}


@pytest.mark.parametrize(("call", "array"), ARRAY_CALLS.values(), ids=ARRAY_CALLS)
def test_array_parameter_accepts_array_likes_and_rejects_invalid_values(models, call, array):
    def compute_result(value):
        result = call(models, value)
        return [np.asarray(part) for part in (result if isinstance(result, tuple) else [result])]

    expected = compute_result(array)
    tensor = torch.from_numpy(array.copy())
    wider_dtype = array.astype(np.int64 if array.dtype == np.uint8 else np.float64)
    reversed_strides = array[::-1].copy()[::-1]
    for value in (tensor, array.tolist(), list(array), list(tensor), wider_dtype, reversed_strides):
        np.testing.assert_equal(compute_result(value), expected)
    invalid_values = (
        None,
        "text",
        1.5,
        [],
        {},
        array[None],
        array[..., :-1],
        array * np.nan,
        (array, {}),
        [array, array[0]],
    )
    for value in invalid_values:
        with pytest.raises(MindseyeError, match=r"\A[^\n]*\Z"):
            call(models, value)


def test_shape_error_reports_callers_shapes():
    with pytest.raises(MindseyeError, match=r"shape \(1, 3\); expected \(3,\)"):
        step_once(gymnasium.make(RACING_ID), np.zeros((1, 3), np.float32))


@pytest.mark.parametrize("convert", [np.int64, float, np.float64, np.array, torch.tensor])
def test_integer_parameters_accept_any_integral_scalar(models, convert):
    evaluate = partial(mindseye.evaluate, models.agent)
    assert evaluate(episodes=convert(1), seed=convert(10**9), workers=convert(1)) == evaluate(episodes=1, workers=1)
    models.agent.reset(seed=convert(3))
    assert gymnasium.make_vec(RACING_ID, 2, num_threads=convert(1)).reset(seed=convert(3))[0].shape == (2, 96, 96, 3)


def test_train_accepts_numpy_values_tensors_and_config_file(tmp_path):
    (tmp_path / "config.toml").write_text("repeat = 2\nseed = 9\n")
    overrides = {
        "seed": np.int64(1),
        "sigma": torch.tensor(0.25),
        "conv_channels": np.array([4, 4]),
        "vision": np.str_("VAE"),
    }
    overrides |= {
        "conv_padding": np.False_,
        "conv_strides": [np.int32(8), 2],
        "env_arguments": {"episode_length": np.int64(3)},
    }
    mindseye.train(
        "BrightHalf-v0",
        tmp_path / "run",
        config=tmp_path / "config.toml",
        workers=np.int64(1),
        **MINIMAL_SETTINGS | overrides,
    )
    text = (tmp_path / "run/settings.toml").read_text()
    assert all(line in text for line in ("seed = 1\n", "repeat = 2\n", "sigma = 0.25\n", "conv_padding = false\n"))


INVALID_VALUES = [None, 2.5, -1, [3], object(), np.zeros(2), float("nan")]
SHARED_PARAMETER_NAMES = "env_arguments", "layouts", "workers", "device", "cluster"


@pytest.mark.parametrize(
    ("function_name", "parameter_name"),
    [
        *(
            ("train", parameter_name)
            for parameter_name in (
                "env",
                "out",
                "preset",
                "config",
                "vision_from",
                "vision_model",
                "seed",
                *SHARED_PARAMETER_NAMES,
            )
        ),
        *(
            ("evaluate", parameter_name)
            for parameter_name in ("agent", "env", "episodes", "seed", *SHARED_PARAMETER_NAMES)
        ),
        *(("load", parameter_name) for parameter_name in ("agent", "vision_model")),
        *(("load_vision", parameter_name) for parameter_name in ("run", "vision_model")),
    ],
)
def test_invalid_argument_raises_mindseye_error(smoke_run, tmp_path, function_name, parameter_name):
    valid_arguments = {
        "train": {"env": "racing", "out": tmp_path / "run"},
        "evaluate": {"agent": smoke_run.run_directory},
        "load": {"agent": smoke_run.run_directory},
        "load_vision": {"run": smoke_run.run_directory},
    }[function_name]
    none_is_invalid = parameter_name in valid_arguments or parameter_name in ("episodes", "seed", "device")
    for value in INVALID_VALUES[not none_is_invalid :]:
        with pytest.raises(MindseyeError, match=r"\A[^\n]*\Z"):
            getattr(mindseye, function_name)(**valid_arguments | {parameter_name: value})
    assert not list(tmp_path.iterdir())


def test_other_invalid_calls_raise_mindseye_error(models):
    for call in (
        lambda: models.agent.reset(seed=2.5),
        lambda: mindseye.load_vision("racing-gqn-absent"),
        lambda: LatentObservation(gymnasium.make(RACING_ID), "racing-gqn"),
        lambda: BatchedVecEnv(RACING_ID, 2.5),
        lambda: gymnasium.make("mindseye/Maze-v0", max_turn="wide"),
        lambda: gymnasium.make_vec(RACING_ID, 2).reset(seed=[1]),
    ):
        with pytest.raises(MindseyeError):
            call()

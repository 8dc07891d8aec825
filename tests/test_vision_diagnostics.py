"""Frame standardization, the vision stage's diagnostics, and frame collection."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from conftest import MINIMAL_SETTINGS
from gymnasium import spaces
from PIL import Image

import mindseye
from mindseye.config.settings import create_settings
from mindseye.envs.agent_interface import compute_area_means, resize_by_area
from mindseye.envs.defaults import resolve_settings
from mindseye.envs.selection import EnvSelection
from mindseye.errors import MindseyeError
from mindseye.models.compiled_agent import compile_agent
from mindseye.storage.run_directory import RunDirectory
from mindseye.training.factories import create_agent, create_view_sampler
from mindseye.training.vision_diagnostics import check_latents_vary, compute_diagnostics
from mindseye.training.vision_stage import VisionStage, build_vision

SMALL_VISION = {"latents": 4, "encoder_hidden": 32, "decoder_hidden": 32, "decoder_channels": 8, "vision_shards": 1}
RUN_OPTIONS = MINIMAL_SETTINGS | {"workers": 1, "vision_shards": 1}
ONLINE_OPTIONS = {"poses": "reported", "vision_rounds": 2, "memory_generations": 2, "whiten_latents": True}
DOT_COLUMNS = 8, 24, 40, 56


def render_dot(column):
    frame = np.full((64, 64, 3), 255, np.uint8)
    frame[48:] = 40, 160, 80
    frame[32:35, column : column + 3] = 128
    return frame


DOT_FRAMES = np.array([render_dot(column) for column in DOT_COLUMNS])


class DotEnv(gymnasium.Env):
    """A gray 3x3 dot on a static background, at one of the first `position_count` of `DOT_COLUMNS`."""

    observation_space = spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def __init__(self, position_count=4):
        self._position_count = position_count

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return DOT_FRAMES[self.np_random.integers(self._position_count)], float(action), False, False, {}


gymnasium.register("Dot-v0", DotEnv, max_episode_steps=8, disable_env_checker=True)


def train_vision(**overrides):
    env_config = EnvSelection("Dot-v0").resolve()
    values = SMALL_VISION | {"vision_steps": 200, "vision_batch": 8, "replay_frames": 64, "vision_rate": 0.01}
    settings = resolve_settings(env_config.env, "default", values | overrides)
    view_sampler = create_view_sampler(env_config, settings, create_agent(env_config, settings).interface)
    with ThreadPoolExecutor(1) as executor:
        stage = VisionStage(settings, view_sampler, executor)
        while stage.completed_steps < stage.total_steps:
            metrics = stage.run_iteration()
    return stage.model, metrics | {"step": stage.completed_steps}, settings


def read_vision_metrics(run_directory):
    rows = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["stage"] == "vision"]


def test_default_vae_encodes_small_object():
    model, metrics, settings = train_vision()
    check_latents_vary(metrics, settings)
    assert metrics["relative_error"] < 0.5 and metrics["active_latents"] > 0
    assert metrics["mean_image_error"] == pytest.approx(DOT_FRAMES.var(0).mean() ** 0.5, rel=0.1)
    # `pixel_error` is in units of 255 too. It includes the posterior's noise, so it exceeds the error of `decode`.
    assert metrics["relative_error"] < metrics["pixel_error"] / metrics["mean_image_error"] < 0.5
    with torch.no_grad():
        reconstructions = model.decode(model.encoder.encode(torch.from_numpy(DOT_FRAMES)))
    assert reconstructions[:, 33, np.add(DOT_COLUMNS, 1), 0].argmin(1).tolist() == [0, 1, 2, 3]


def test_unstandardized_vae_misses_small_object_and_is_rejected():
    _, metrics, settings = train_vision(standardize_frames=False)
    assert metrics["relative_error"] > 0.95 and metrics["active_latents"] == 0
    with pytest.raises(MindseyeError, match=r"z does not vary with the frame .* try standardize_frames=true"):
        check_latents_vary(metrics, settings)


def test_only_gymnasium_vae_is_standardized_by_default():
    assert not resolve_settings("Dot-v0", "default", {"vision": "gqn"}).standardize_frames
    assert not resolve_settings("Dot-v0", "thesis", {}).standardize_frames
    assert not resolve_settings("racing", "default", {"vision": "vae"}).standardize_frames
    with pytest.raises(MindseyeError, match="standardize_frames is for the VAE only"):
        create_settings({"standardize_frames": True})


@pytest.mark.parametrize("encoder_size", [32, 64])
def test_compiled_encoder_standardizes_and_is_batch_invariant(encoder_size):
    env_config = EnvSelection("Dot-v0").resolve()
    agent = create_agent(env_config, resolve_settings(env_config.env, "default", {"encoder_size": encoder_size}))
    small_frames = torch.randint(256, (11, 32, 32, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    frames = small_frames.repeat_interleave(2, 1).repeat_interleave(2, 2)
    agent.encoder.standardizer.fit([frames[:2], frames[2:3]])
    residuals = frames[:3].double() - frames[:3].double().mean(0)
    assert agent.encoder.standardizer.std.item() == pytest.approx(residuals.square().mean().sqrt().item())
    compiled_encoder = compile_agent(agent).encoder
    inputs = small_frames if encoder_size == 32 else frames
    outputs = compiled_encoder(inputs)
    torch.testing.assert_close(outputs, agent.encoder(frames).detach())
    assert torch.equal(outputs, torch.cat([compiled_encoder(frame[None]) for frame in inputs]))


def test_online_and_reused_vision_keep_statistics_and_diagnostics(tmp_path, capsys):
    options = RUN_OPTIONS | ONLINE_OPTIONS | {"replay_frames": 120}
    mindseye.train("Dot-v0", tmp_path / "source", **options)
    stderr = capsys.readouterr().err
    assert "120/120 from random actions" in stderr and "of 4 latents are active" in stderr
    assert all("relative_error" in row for row in read_vision_metrics(tmp_path / "source"))
    mindseye.train("Dot-v0", tmp_path / "reused", vision_from=tmp_path / "source", **options)
    for name in "source", "reused":
        standardizer = mindseye.load(tmp_path / name).encoder.standardizer
        np.testing.assert_allclose(standardizer.mean_frame, DOT_FRAMES.mean(0), atol=20)
        assert standardizer.std.item() == pytest.approx(DOT_FRAMES.var(0).mean() ** 0.5, rel=0.1)
        with Image.open(tmp_path / name / "reconstructions.png") as image:
            assert image.size == (8 * 132, 2 * 132)


def test_constant_latents_stop_run_unless_search_has_started(tmp_path, monkeypatch):
    options = RUN_OPTIONS | {"vision_steps": 100, "env_arguments": {"position_count": 1}}
    for _ in range(2):  # The second run resumes from the vision checkpoint.
        with pytest.raises(MindseyeError, match=r"^z does not vary, because .* frames are identical.*$"):
            mindseye.train("Dot-v0", tmp_path, **options)
    assert (tmp_path / "reconstructions.png").exists() and not (tmp_path / "search.safetensors").exists()
    with monkeypatch.context() as patch:
        patch.setattr("mindseye.training.run.check_latents_vary", lambda *_: None)
        mindseye.train("Dot-v0", tmp_path, **options)
    mindseye.train("Dot-v0", tmp_path, **options | {"generations": 3})
    assert RunDirectory(tmp_path).get_completed_steps("search") == 3


def test_diagnostics_detect_dead_gqn_encoder_and_place_frames_above_reconstructions():
    settings = create_settings(SMALL_VISION)
    model = build_vision(settings)
    frames = torch.from_numpy(DOT_FRAMES)
    assert compute_diagnostics(model, frames).metrics["active_latents"] == 4
    torch.nn.init.constant_(model.encoder.second.bias, -1e3)
    metrics, png_bytes = compute_diagnostics(model, frames)
    with pytest.raises(MindseyeError, match=r"0 of 4 latents .* try a vision_rate below 0.003"):
        check_latents_vary(metrics | {"step": 100}, settings)
    check_latents_vary(metrics | {"step": 60}, replace(settings, vision_steps=60))
    check_latents_vary({"step": 100, "pixel_error": 9.0, "kl": 0.0}, settings)
    image = np.asarray(Image.open(io.BytesIO(png_bytes)))
    np.testing.assert_array_equal(image[2:130:2, 2:130:2], DOT_FRAMES[0])
    np.testing.assert_array_equal(image[134:262:2, 2:130:2], model.decode(model.encoder.encode(frames).detach())[0])


@pytest.mark.parametrize("shape, size", [((400, 600, 3), 64), ((210, 160, 3), 384)])
def test_large_image_resize_matches_onnx_area_means(shape, size):
    image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    resized = resize_by_area(image, size)
    assert resized.flags.c_contiguous
    assert np.abs(resized - compute_area_means(image.astype(float), size)).max() <= 0.501

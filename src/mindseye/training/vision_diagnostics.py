"""Measuring what a trained vision model's z contains, and detecting a collapsed model before the search."""

import io
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mindseye.config.settings import Settings
from mindseye.errors import MindseyeError
from mindseye.models.vae import VAE
from mindseye.models.vision import VisionModel

_IMAGE_FRAME_COUNT = 8
_IMAGE_SCALE = 2
_IMAGE_BORDER = 2
_MIN_ACTIVE_STD = 0.1  # Of a VAE's posterior mean, whose prior has 1: the active units of Burda et al. (2016).
_MIN_RELATIVE_STD = 1e-5  # Other models' latents have no fixed scale, so any variation above rounding error counts.
_MAX_COLLAPSED_STD = 0.01  # Whitening can still recover the frame's content from inactive latents above this.
_MIN_CHECKED_STEPS = 100  # An almost untrained model's latents also vary little.


class VisionDiagnostics(NamedTuple):
    metrics: dict[str, float]
    reconstructions_png: bytes | None
    """Frames above their reconstructions, or None if the model has no `decode`."""


@torch.no_grad()
def compute_diagnostics(model: VisionModel, frames: Tensor) -> VisionDiagnostics:
    """Evaluate `model` on uint8 `frames` (count, height, width, 3), which are on its device."""
    encoder = model.eval().encoder
    latent_batches = [encoder(batch)[:, : encoder.latents].float() for batch in frames.split(encoder.batch_size)]
    raw_latents = torch.cat(latent_batches).cpu().double()
    latent_stds = raw_latents.std(0)
    min_std = _MIN_ACTIVE_STD if isinstance(model, VAE) else _MIN_RELATIVE_STD * raw_latents.abs().mean(0)
    pixels = frames.cpu().float()
    mean_image_error = _compute_rms(pixels - pixels.mean(0))
    metrics = {
        "active_latents": int((latent_stds > min_std).sum()),
        "max_latent_std": latent_stds.max().item(),
        "mean_image_error": mean_image_error,
    }
    try:
        reconstructions = torch.cat([model.decode(encoder.whiten(batch)).cpu() for batch in latent_batches])
    except NotImplementedError:
        return VisionDiagnostics(metrics, None)
    if reconstructions.shape != frames.shape:  # A custom model may decode at another resolution.
        return VisionDiagnostics(metrics, None)
    if mean_image_error:
        metrics["relative_error"] = _compute_rms(pixels - reconstructions) / mean_image_error
    return VisionDiagnostics(metrics, _encode_comparison_png(frames.cpu(), reconstructions.byte()))


def _compute_rms(values: Tensor) -> float:
    return float(np.sqrt(np.square(values.numpy()).mean(dtype=np.float64)))


def _encode_comparison_png(frames: Tensor, reconstructions: Tensor) -> bytes:
    tiles = torch.stack([frames[:_IMAGE_FRAME_COUNT], reconstructions[:_IMAGE_FRAME_COUNT]]).numpy()
    tiles = tiles.repeat(_IMAGE_SCALE, 2).repeat(_IMAGE_SCALE, 3)
    tiles = np.pad(tiles, [(0,) * 2] * 2 + [(_IMAGE_BORDER,) * 2] * 2 + [(0,) * 2], constant_values=128)
    file = io.BytesIO()
    Image.fromarray(np.vstack([np.hstack(row) for row in tiles])).save(file, "png")
    return file.getvalue()


def describe_diagnostics(metrics_row: Mapping[str, float], settings: Settings) -> str:
    """Return one line that summarizes the diagnostics in the vision stage's last `metrics_row`."""
    description = f"Vision: {metrics_row['active_latents']} of {settings.latents} latents are active"
    if "relative_error" in metrics_row:
        description += f", and the reconstruction error is {metrics_row['relative_error']:.0%} of the mean image's"
    return description


def check_latents_vary(metrics_row: Mapping[str, float], settings: Settings) -> None:
    """Raise `MindseyeError` if the vision stage's last `metrics_row` shows that z does not vary with the frame.

    A row from a version that logged no diagnostics passes.
    """
    if metrics_row["step"] < _MIN_CHECKED_STEPS or "active_latents" not in metrics_row:
        return
    if metrics_row["active_latents"] or metrics_row["max_latent_std"] > _MAX_COLLAPSED_STD:
        return
    if not metrics_row["mean_image_error"]:
        raise MindseyeError(
            "z does not vary, because the sampled training frames are identical; check that the environment's image "
            "changes under random actions (observation_key selects the image), then use a new --out"
        )
    remedies = [f"a vision_rate below {settings.vision_rate:g}"]
    if settings.vision == "vae":
        remedies.insert(0, f"a pixel_sigma below {settings.pixel_sigma:g}")
        if not settings.standardize_frames:
            remedies.insert(0, "standardize_frames=true")
    raise MindseyeError(
        f"the vision model collapsed: z does not vary with the frame (0 of {settings.latents} latents are active "
        f"after {metrics_row['step']} steps), so the controller would have no input; "
        f"try {' or '.join(remedies)}, with a new --out"
    )

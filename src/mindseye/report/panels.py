"""Composing video frames from a grid of labeled panels."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from mindseye.models.vision import VisionModel

DECODE_BATCH_SIZE = 32
_MACROBLOCK_SIZE = 16  # H.264's, in pixels. Every panel dimension is a multiple of it.
_PANEL_HEIGHT = 192
_LABEL_HEIGHT = 32

Panels = Mapping[str, Sequence[np.ndarray] | np.ndarray]
"""One row of panels: for each label, its uint8 frames (time, height, width, 3)."""


def decode_latents(vision: VisionModel, latents: torch.Tensor) -> np.ndarray:
    """Decode `latents` (time, latents) to uint8 frames (time, height, width, 3)."""
    return torch.cat([vision.decode(batch) for batch in latents.split(DECODE_BATCH_SIZE)]).numpy()


def resize_image(image: np.ndarray, height: int) -> np.ndarray:
    """Scale `image` to `height`, with the width rounded to a multiple of the macroblock size."""
    width = _MACROBLOCK_SIZE * round(height * image.shape[1] / image.shape[0] / _MACROBLOCK_SIZE)
    resampling = Image.Resampling.NEAREST if height > len(image) else Image.Resampling.BOX
    return np.asarray(Image.fromarray(image).resize((width, height), resampling))


@cache
def _render_label(text: str, width: int) -> np.ndarray:
    image = Image.new("RGB", (width, _LABEL_HEIGHT), "#1c1c22")
    ImageDraw.Draw(image).text((width / 2, _LABEL_HEIGHT / 2), text, "white", ImageFont.load_default(15), "mm")
    return np.asarray(image)


def compose_panels(*rows: Panels, height: int = _PANEL_HEIGHT) -> Iterator[np.ndarray]:
    """Yield video frames of `rows`, with each panel scaled to `height`. A shorter panel repeats its last frame."""

    def render_panel(label: str, frames: Sequence[np.ndarray] | np.ndarray, frame_index: int) -> np.ndarray:
        image = resize_image(frames[min(frame_index, len(frames) - 1)], height).copy()
        image[:, -2:] = _render_label("", 2)[0]  # A separator in the labels' background color.
        return np.vstack([_render_label(label, image.shape[1]), image])

    for frame_index in range(max(len(frames) for row in rows for frames in row.values())):
        yield np.vstack([np.hstack([render_panel(*panel, frame_index) for panel in row.items()]) for row in rows])

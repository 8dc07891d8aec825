"""Layers that the vision models share, and conversion between frames and grids of patches."""

import torch
from torch import Tensor, nn

from mindseye.config.settings import VisionTrainingSettings


def create_grid_convolution(input_channels: int, output_channels: int, kernel_size: int) -> nn.Conv2d:
    """Return a channels-last convolution that preserves the height and width if `kernel_size` is odd."""
    convolution = nn.Conv2d(input_channels, output_channels, kernel_size, padding=kernel_size // 2)
    return convolution.to(memory_format=torch.channels_last)


class GridProjection(nn.Module):
    """An MLP from vectors (batch, input_size) to feature maps (batch, channels, grid_size, grid_size)."""

    def __init__(self, input_size: int, settings: VisionTrainingSettings) -> None:
        super().__init__()
        self.grid_size = settings.decoder_grid
        self.channels = settings.decoder_channels // 2
        hidden_size = settings.decoder_hidden
        self.layers = nn.Sequential(
            nn.Linear(input_size, hidden_size),
            nn.ReLU(),
            nn.Linear(hidden_size, hidden_size),
            nn.ReLU(),
            nn.Linear(hidden_size, self.grid_size**2 * self.channels),
            nn.ReLU(),
        )

    def forward(self, vectors: Tensor) -> Tensor:
        return self.layers(vectors).view(-1, self.grid_size, self.grid_size, self.channels).permute(0, 3, 1, 2)


def get_patch_size(frame_size: int, grid_size: int) -> int:
    """Return the number of values in one RGB patch."""
    return 3 * (frame_size // grid_size) ** 2


def to_patches(frames: Tensor, grid_size: int) -> Tensor:
    """Convert uint8 (batch, size, size, 3) to float32 (batch, patch_size, grid_size, grid_size) in [-0.5, 0.5].

    In this format, a transposed convolution whose kernel size equals its stride is a 1x1 convolution, which is faster.
    """
    batch_size, frame_size = frames.shape[:2]
    patches = frames.reshape(batch_size, grid_size, frame_size // grid_size, grid_size, -1).transpose(2, 3)
    return patches.reshape(batch_size, grid_size, grid_size, -1).float().div_(255).sub_(0.5).permute(0, 3, 1, 2)


def to_frames(patches: Tensor) -> Tensor:
    """Invert `to_patches`, with rounding and clamping to uint8."""
    batch_size, patch_size, grid_size, _ = patches.shape
    patch_width = round((patch_size / 3) ** 0.5)
    frame_size = grid_size * patch_width
    pixels = patches.permute(0, 2, 3, 1).reshape(batch_size, grid_size, grid_size, patch_width, -1).transpose(2, 3)
    return ((pixels + 0.5) * 255).round().clamp(0, 255).byte().reshape(batch_size, frame_size, frame_size, 3)

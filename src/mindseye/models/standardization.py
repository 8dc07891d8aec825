"""Standardization of frames by the training data's mean image and spread."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

_MIN_STD = 1.0  # Of 255. It bounds the gain if the frames are constant or differ only by rounding.


class FrameStandardizer(nn.Module):
    """Stores the mean image and the standard deviation of the residual, both in pixel values from 0 to 255.

    There is one standard deviation for all pixels, because one for each would be 0 where the training frames are
    constant, and the agent may later reach states that change those pixels.
    """

    mean_frame: Tensor
    std: Tensor

    def __init__(self, frame_size: int) -> None:
        super().__init__()
        self.register_buffer("mean_frame", torch.full((frame_size, frame_size, 3), 128.0))
        self.register_buffer("std", torch.full((1,), 64.0))

    @torch.no_grad()
    def fit(self, frame_batches: Iterable[Tensor]) -> None:
        """Set `mean_frame` and `std` from `frame_batches`, each uint8 (batch, frame_size, frame_size, 3)."""
        sums, squared_sums = torch.zeros(2, *self.mean_frame.shape, dtype=torch.float64)
        frame_count = 0
        for frames in frame_batches:
            values = frames.cpu().float()
            sums += values.sum(0)
            squared_sums += values.square_().sum(0)
            frame_count += len(frames)
        mean_frame = sums / frame_count
        self.mean_frame.copy_(mean_frame)
        self.std.copy_((squared_sums / frame_count - mean_frame**2).mean().clamp(min=_MIN_STD**2).sqrt())

    def compute_mean_frame(self, size: int) -> Tensor:
        """Return the mean image averaged down to (size, size, 3). `size` must divide the frame size."""
        factor = len(self.mean_frame) // size
        return self.mean_frame if factor == 1 else self.mean_frame.reshape(size, factor, size, factor, 3).mean((1, 3))

    def subtract_mean(self, frames: Tensor) -> Tensor:
        """Return the float32 residuals of `frames` (batch, size, size, 3), before the division by `std`."""
        return frames - self.compute_mean_frame(frames.shape[1])

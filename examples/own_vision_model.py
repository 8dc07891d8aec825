"""Train with a custom vision model, a linear autoencoder. Usage: own_vision_model.py DIR"""

import sys

import torch
from torch import nn
from torch.nn import functional

import mindseye
from mindseye.models.encoder import Encoder
from mindseye.models.vision import VisionModel


def downsample_frames(frames: torch.Tensor) -> torch.Tensor:
    """Map uint8 `frames` (batch, 64, 64, 3) to (batch, 3 * 16 * 16) in [-0.5, 0.5]."""
    return functional.avg_pool2d(frames.permute(0, 3, 1, 2) / 255 - 0.5, 4).flatten(1)


class LinearEncoder(Encoder):
    def __init__(self, latents: int) -> None:
        super().__init__(latents)
        self.layer = nn.Linear(3 * 16 * 16, latents)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return self.layer(downsample_frames(frames))


class LinearAutoencoder(VisionModel):
    def __init__(self, latents: int) -> None:
        super().__init__()
        self.encoder = LinearEncoder(latents)
        self.decoder = nn.Linear(latents, 3 * 16 * 16)

    def forward(self, frames: torch.Tensor, poses: torch.Tensor, rng: torch.Generator) -> tuple[torch.Tensor, ...]:
        """Return the summed squared error and a KL divergence of 0, for `frames` (scenes, 1, 64, 64, 3)."""
        reconstruction = self.decoder(self.encoder(frames[:, 0]))
        squared_error = functional.mse_loss(reconstruction, downsample_frames(frames[:, 0]), reduction="sum")
        return squared_error, squared_error.new_zeros(())


if __name__ == "__main__":  # Spawned workers import this file.
    mindseye.train("racing", sys.argv[1], preset="smoke", vision_model=LinearAutoencoder)
    agent = mindseye.load(sys.argv[1], vision_model=LinearAutoencoder)
    print(mindseye.evaluate(agent, episodes=8)["mean"])

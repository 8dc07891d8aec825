"""The variational autoencoder."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mindseye.config.settings import Settings
from mindseye.models.encoder import build_encoder
from mindseye.models.pixels import GridProjection, create_grid_convolution, get_patch_size, to_frames, to_patches
from mindseye.models.vision import VisionModel

_FREE_NATS_PER_LATENT = 0.5  # A frame's KL divergence has no gradient below this, as in Ha's VAE.


def _build_compact_decoder(settings: Settings, frame_size: int) -> nn.Module:
    projection = GridProjection(settings.latents, settings)
    return nn.Sequential(
        projection,
        create_grid_convolution(projection.channels, settings.decoder_channels, settings.decoder_kernel),
        nn.ReLU(),
        create_grid_convolution(settings.decoder_channels, get_patch_size(frame_size, settings.decoder_grid), 1),
    )


class _HaDecoder(nn.Module):
    """Ha's decoder: transposed convolutions that upsample from 1 pixel a side to 5, 13, 30 and 64."""

    def __init__(self, latents: int, has_sigmoid: bool) -> None:
        super().__init__()
        self._has_sigmoid = has_sigmoid
        self.dense = nn.Linear(latents, 1024)
        layer_shapes = (1024, 128, 5), (128, 64, 5), (64, 32, 6), (32, 3, 6)  # Input and output channels, kernel size.
        self.layers = nn.ModuleList(nn.ConvTranspose2d(*shape, stride=2) for shape in layer_shapes)

    def forward(self, latents: Tensor) -> Tensor:
        features = self.dense(latents)[..., None, None]
        for layer in self.layers[:-1]:
            features = layer(features).relu_()
        outputs = self.layers[-1](features)
        return outputs.sigmoid() - 0.5 if self._has_sigmoid else outputs


class VAE(VisionModel):
    """A convolutional VAE, trained to reconstruct single frames."""

    def __init__(self, settings: Settings, frame_size: int) -> None:
        super().__init__()
        is_ha_decoder = settings.decoder == "thesis"
        self._patch_grid_size = frame_size if is_ha_decoder else settings.decoder_grid
        self.encoder = build_encoder(settings, frame_size)
        self.decoder = (
            _HaDecoder(settings.latents, has_sigmoid=not settings.standardize_frames)  # Residuals are unbounded.
            if is_ha_decoder
            else _build_compact_decoder(settings, frame_size)
        )
        self._decoder_activation_count = 2 * settings.decoder_channels * settings.decoder_grid**2 + 12 * frame_size**2

    def forward(self, frames: Tensor, poses: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """See `VisionModel.forward`. Each scene has one view, and `poses` is ignored."""
        mean, log_variance = self.encoder(frames[:, 0]).float().chunk(2, 1)
        noise = torch.randn(mean.shape, generator=rng, device=rng.device)
        reconstruction = self._decode_patches(sample_latents(mean, log_variance, noise))
        target = to_patches(frames[:, 0], self._patch_grid_size)
        squared_error = functional.mse_loss(reconstruction.float(), target, reduction="sum")
        kl = 0.5 * (mean**2 + log_variance.exp() - 1 - log_variance).sum(1)
        return squared_error, torch.where(kl >= _FREE_NATS_PER_LATENT * mean.shape[1], kl, kl.detach()).sum()

    def _decode_patches(self, raw_latents: Tensor) -> Tensor:
        """Return the decoder's output in the format and units of `to_patches`, with any standardization inverted."""
        outputs = self.decoder(raw_latents)
        if not (standardizer := self.get_standardizer()):
            return outputs
        mean_patches = to_patches(standardizer.mean_frame[None].clone(), self._patch_grid_size)
        return torch.addcmul(mean_patches, outputs.float(), standardizer.std / 255)

    def count_scene_activations(self) -> int:
        return self.encoder.activation_count + self._decoder_activation_count

    @torch.no_grad()
    def decode(self, latents: Any) -> Tensor:
        """Reconstruct frames from an agent's latents.

        Args:
            latents: Whitened latents of shape (batch, latents), as from `Agent.encode` or `Agent.predict`.

        Returns:
            The frames, a uint8 tensor of shape (batch, 64, 64, 3) on the model's device.

        Raises:
            MindseyeError: If `latents` have the wrong shape or are not finite.
        """
        return to_frames(self._decode_patches(self.encoder.unwhiten(self.convert_latents(latents))))


def sample_latents(mean: Tensor, log_variance: Tensor, noise: Tensor) -> Tensor:
    """Return a reparameterized sample of z, given standard normal `noise` (eq. 3.4)."""
    return mean + (0.5 * log_variance).exp() * noise.to(mean.device)

"""The base class of the built-in and custom vision models."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mindseye.config.settings import VisionArchitecture
from mindseye.conversion import convert_floats, format_value
from mindseye.errors import MindseyeError
from mindseye.models.encoder import Encoder, PlainEncoder
from mindseye.models.standardization import FrameStandardizer


class VisionModel(nn.Module):
    """An encoder, together with the decoder and the loss that train it.

    To train a custom model, subclass this and pass the class as `vision_model` to `mindseye.train`. Its constructor
    receives the number of latents and must set `encoder`. It must implement `forward`, and may override `decode`,
    `view_counts` and `count_scene_activations`. `examples/own_vision_model.py` is a complete example.

    Attributes:
        encoder: The `Encoder`, which is the only part that the agent contains.
        view_counts: The numbers of views per scene that `forward` accepts. Each gradient step samples one of them.
            The default is a single view.
    """

    encoder: Encoder
    view_counts = range(1, 2)

    def forward(self, frames: Tensor, poses: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Compute the two terms of the training loss. Subclasses must implement this.

        Training minimizes the negative ELBO, `squared_error / (2 * pixel_sigma**2) + kl`, averaged over the scenes.
        Several threads may call this concurrently, each with one shard of the batch.

        Args:
            frames: RGB views of each scene, uint8 of shape (scenes, views, 64, 64, 3). `views` is in `view_counts`.
            poses: The x, y and heading in radians of each view, of shape (scenes, views, 3). They are meaningful only
                if the environment has poses.
            rng: The generator to use for all sampling, so that a run is reproducible. For a custom model it is on the
                CPU, whatever the model's device.

        Returns:
            Two scalar tensors, each summed over the scenes: the squared reconstruction error, with pixels scaled to a
            range of 1, and the KL divergence in nats, which is zero for a model that is not variational.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement forward(frames, poses, rng)")

    def decode(self, latents: Tensor) -> Tensor:
        """Reconstruct frames from an agent's latents. Training does not require this.

        Args:
            latents: Whitened latents of shape (batch, latents), as from `Agent.encode` or `Agent.predict`.
                `self.encoder.unwhiten(self.convert_latents(latents))` converts them to the encoder's raw outputs.

        Returns:
            The frames, a uint8 tensor of shape (batch, 64, 64, 3).

        Raises:
            NotImplementedError: If the subclass does not override this.
        """
        raise NotImplementedError(f"{type(self).__name__} does not implement decode(latents)")

    def count_scene_activations(self) -> int:
        """Estimate the memory use of training, so that a `vision_batch` that is too large is rejected in advance.

        Returns:
            The approximate number of activations that a gradient step stores for each scene, or 0 if that is unknown.
        """
        return 0

    def get_standardizer(self) -> FrameStandardizer | None:
        """Return the encoder's frame statistics, or None unless `standardize_frames` is true."""
        return self.encoder.standardizer if isinstance(self.encoder, PlainEncoder) else None

    def convert_latents(self, latents: Any) -> Tensor:
        """Return `latents` as a tensor (batch, latents) on the model's device. Raises `MindseyeError` if invalid."""
        values = convert_floats("latents", latents, ("batch", self.encoder.latents))
        return torch.from_numpy(values).to(self.encoder.whitening)


VisionFactory = Callable[[int], VisionModel]
"""Builds a custom vision model, given the number of latents."""


def build_custom_model(architecture: VisionArchitecture, factory: VisionFactory | None) -> VisionModel | None:
    """Return the model from `factory`, or None if `architecture.vision` names a built-in model.

    Raises `MindseyeError` if `factory` is missing, unexpected or invalid.
    """
    if architecture.vision != "custom":
        if factory is not None:
            raise MindseyeError(f"vision_model was passed, but vision={architecture.vision!r}; expected 'custom'")
        return None
    if factory is None:
        raise MindseyeError(
            "vision='custom' requires the model's class, which is not stored; "
            "pass it as vision_model to mindseye.train or mindseye.load"
        )
    model = factory(architecture.latents) if callable(factory) and not isinstance(factory, nn.Module) else None
    if not isinstance(model, VisionModel) or not isinstance(getattr(model, "encoder", None), Encoder):
        raise MindseyeError(
            f"vision_model is {format_value(factory)}; "
            "expected a class or function that builds a VisionModel whose `encoder` is an Encoder"
        )
    return model

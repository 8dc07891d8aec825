"""The Generative Query Network, which predicts a view of a scene from the summed representations of other views."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mindseye.config.settings import FRAME_SIZE, Settings
from mindseye.conversion import convert_floats, convert_pixels
from mindseye.models.draw import CompactDraw, ThesisDraw
from mindseye.models.encoder import build_encoder, create_identity_pose
from mindseye.models.pixels import to_frames, to_patches
from mindseye.models.vision import VisionModel

_VALUES_PER_FRAME = 3 * FRAME_SIZE**2
_TENSORS_PER_CELL = 12  # Gates and states of a DRAW cell, in units of its channels.


def compute_relative_poses(poses: Tensor, context_count: int) -> Tensor:
    """Express `poses` relative to the mean pose of each scene's first `context_count` views (eq. 3.1-3.3).

    Maps (scenes, views, 3) of x, y and heading to float32 (scenes, views, 4) of x, y, sine and cosine.
    """
    offsets = poses[..., :2] - poses[:, :context_count, :2].mean(1, keepdim=True)
    headings = poses[:, :context_count, 2]
    mean_heading = torch.atan2(headings.sin().sum(1, keepdim=True), headings.cos().sum(1, keepdim=True))
    x, y = offsets[..., 0], offsets[..., 1]
    rotations = poses[..., 2] - mean_heading
    cos, sin = mean_heading.cos(), mean_heading.sin()
    return torch.stack([x * cos + y * sin, y * cos - x * sin, rotations.sin(), rotations.cos()], -1).float()


class GQN(VisionModel):
    """A pose-conditioned encoder and a DRAW decoder, trained on 1 to `context_views` context views of each scene."""

    def __init__(self, settings: Settings, frame_size: int) -> None:
        super().__init__()
        is_thesis_decoder = settings.decoder == "thesis"
        self.encoder = build_encoder(settings, frame_size)
        self.decoder = (ThesisDraw if is_thesis_decoder else CompactDraw)(settings, frame_size)
        self.view_counts = range(2, settings.context_views + 2)
        cell_size = (settings.decoder_channels + settings.inference_channels) * settings.decoder_grid**2
        canvas_size = settings.decoder_channels * frame_size**2 if is_thesis_decoder else _VALUES_PER_FRAME
        self._decoder_activation_count = settings.draw_steps * (_TENSORS_PER_CELL * cell_size + canvas_size)

    def _compute_query(self, context_frames: Tensor, poses: Tensor) -> Tensor:
        """Return (scenes, latents + 4): the scene representation (eq. 3.6), and the last view's relative pose."""
        scene_count, context_count = context_frames.shape[:2]
        poses = compute_relative_poses(poses, context_count)
        representations = self.encoder(context_frames.flatten(0, 1), poses[:, :context_count].flatten(0, 1))
        return torch.cat([representations.view(scene_count, context_count, -1).sum(1), poses[:, -1]], 1)

    def forward(self, frames: Tensor, poses: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """See `VisionModel.forward`. Each scene's last view is the target, and its other views are the context."""
        target = to_patches(frames[:, -1], self.decoder.patch_grid_size)
        prediction, kl = self.decoder(self._compute_query(frames[:, :-1], poses), target, rng)
        # With the channels last in the shape as in memory, the gradient needs no change of memory format.
        return functional.mse_loss(prediction.permute(0, 2, 3, 1), target.permute(0, 2, 3, 1), reduction="sum"), kl

    def count_scene_activations(self) -> int:
        view_activation_count = self.encoder.activation_count + _VALUES_PER_FRAME
        return (len(self.view_counts) + 1) * view_activation_count + self._decoder_activation_count

    @torch.no_grad()
    def imagine(self, frames: Any, poses: Any, rng: torch.Generator | None = None) -> Tensor:
        """Predict the view of each scene from a query pose, given context views.

        Args:
            frames: The context views, uint8 of shape (scenes, views, 64, 64, 3), as an array, tensor or nested lists.
            poses: The pose of each context view followed by the query pose, of shape (scenes, views + 1, 3). A pose is
                x, y and a heading in radians. One unit of length is 3 units of CarRacing or 18 of the maze.
            rng: The generator for sampling DRAW's latents from the prior. None uses the prior's means, so the result
                is deterministic.

        Returns:
            The predicted frames, a uint8 tensor of shape (scenes, 64, 64, 3) on the model's device.

        Raises:
            MindseyeError: If an array has the wrong shape, `frames` are not integers from 0 to 255, or `poses` are not
                finite.
        """
        frames = convert_pixels("frames", frames, ("scenes", "views", FRAME_SIZE, FRAME_SIZE, 3))
        poses = convert_floats("poses", poses, (len(frames), frames.shape[1] + 1, 3))
        device = self.encoder.whitening.device
        query = self._compute_query(
            torch.from_numpy(frames.copy()).to(device), torch.from_numpy(poses.copy()).to(device)
        )
        return to_frames(self.decoder(query, None, rng)[0])

    @torch.no_grad()
    def decode(self, latents: Any) -> Tensor:
        """Reconstruct frames from an agent's latents, at the encoded view's pose and with the prior's means.

        Args:
            latents: Whitened latents of shape (batch, latents), as from `Agent.encode` or `Agent.predict`.

        Returns:
            The frames, a uint8 tensor of shape (batch, 64, 64, 3) on the model's device.

        Raises:
            MindseyeError: If `latents` have the wrong shape or are not finite.
        """
        latents = self.convert_latents(latents)
        poses = create_identity_pose(latents).expand(len(latents), -1)
        return to_frames(self.decoder(torch.cat([self.encoder.unwhiten(latents), poses], 1), None, None)[0])

"""The encoders, which map frames to the latents z."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from mindseye.config.settings import FRAME_SIZE, VisionArchitecture
from mindseye.errors import MindseyeError
from mindseye.models.pixels import create_grid_convolution
from mindseye.models.standardization import FrameStandardizer

POSE_SIZE = 4
"""A relative pose is x, y, and the sine and cosine of the heading."""
_PIXEL_MEAN = 128.0
_PIXEL_SCALE = 64.0
_WHITENING_FLOOR = 0.1  # A fraction of the largest eigenvalue. It limits the gain in directions that are only noise.
_MIN_SIGNAL_FRACTION = 0.02  # Keeps the whitening matrix invertible, which decoding requires.


class Encoder(nn.Module):
    """The base class of encoders: the part of a vision model that an agent contains.

    A subclass calls `super().__init__(latents)` and implements `forward`. This class adds the whitening transform,
    which is the identity until training fits it. An agent runs its encoder in evaluation mode.

    Args:
        latents: The size of the latent vector z.

    Attributes:
        batch_size: The number of frames to encode in one call. Larger batches of the default encoder exceed the CPU
            cache, and a subclass with larger activations should lower it.
        activation_count: The approximate number of activations for one frame, or 0 if that is unknown.
    """

    whitening_mean: Tensor
    whitening: Tensor
    batch_size = 192
    activation_count = 0

    def __init__(self, latents: int) -> None:
        super().__init__()
        self.latents = latents
        self.register_buffer("whitening_mean", torch.zeros(latents))
        self.register_buffer("whitening", torch.eye(latents))

    def forward(self, frames: Tensor) -> Tensor:
        """Compute the unwhitened latents. Subclasses must implement this.

        Args:
            frames: RGB frames, uint8 of shape (batch, 64, 64, 3).

        Returns:
            A float tensor of shape (batch, outputs), whose first `latents` columns are z before whitening. A
            variational encoder appends `latents` log-variances, which the setting `sample_latents` requires.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement forward(frames)")

    def encode(self, frames: Tensor) -> Tensor:
        """Return whitened z (batch, latents): a GQN's representation of a single view, or a VAE's posterior mean."""
        return self.whiten(self(frames)[:, : self.latents])

    def whiten(self, raw_latents: Tensor) -> Tensor:
        return (raw_latents - self.whitening_mean) @ self.whitening

    def unwhiten(self, latents: Tensor) -> Tensor:
        return latents @ self.whitening.inverse() + self.whitening_mean

    @torch.no_grad()
    def fit_whitening(self, frame_batches: Iterable[Tensor], sampled: bool = False) -> None:
        """Fit the whitening transform to `frame_batches`, by regularized PCA of their latents.

        A VAE's inactive latent has a constant mean, but its samples are pure noise. So if z is `sampled`, each latent
        is first scaled by the fraction of its variance that the frame explains.
        """
        outputs = torch.cat([self(frames) for frames in frame_batches]).double().cpu()
        latents = outputs[:, : self.latents]
        scales = outputs.new_ones(self.latents)
        if sampled:
            signal_variances = latents.var(0)
            noise_variances = outputs[:, self.latents :].exp().mean(0)
            scales = (signal_variances / (signal_variances + noise_variances)).clamp(min=_MIN_SIGNAL_FRACTION)
        eigenvalues, eigenvectors = torch.linalg.eigh(torch.atleast_2d((latents * scales).T.cov()))
        regularized_eigenvalues = eigenvalues + _WHITENING_FLOOR * eigenvalues[-1] + 1e-12
        self.whitening_mean.copy_(latents.mean(0))
        self.whitening.copy_(scales[:, None] * eigenvectors / regularized_eigenvalues.sqrt())

    @torch.no_grad()
    def align(self, frame_batches: Iterable[Tensor], target_latents: Tensor) -> float:
        """Rotate and shift the whitening transform so that z on `frame_batches` best matches `target_latents`.

        `target_latents` is (frames, latents). Returns the norm of the residual, relative to that of the centered
        targets.
        """
        from scipy.linalg import orthogonal_procrustes  # Imported here so that workers start quickly.

        latents = torch.cat([self.encode(frames) for frames in frame_batches]).double().cpu()
        target_latents = target_latents.double().cpu()
        centered_latents = latents - latents.mean(0)
        centered_targets = target_latents - target_latents.mean(0)
        rotation = torch.from_numpy(orthogonal_procrustes(centered_latents.numpy(), centered_targets.numpy())[0])
        whitening = self.whitening.double().cpu()
        shift = (latents.mean(0) - target_latents.mean(0) @ rotation.T) @ whitening.inverse()
        self.whitening_mean.add_(shift.to(self.whitening))
        self.whitening.copy_(whitening @ rotation)
        return ((centered_latents @ rotation - centered_targets).norm() / (centered_targets.norm() + 1e-12)).item()


def create_identity_pose(like: Tensor) -> Tensor:
    """Return a view's pose relative to itself, (0, 0, 0, 1) (eq. 3.3), on `like`'s device with no host copy."""
    return functional.pad(like.new_ones(1), (POSE_SIZE - 1, 0))


def fold_pixel_normalization(
    convolution: nn.Conv2d, standardizer: FrameStandardizer | None = None
) -> tuple[Tensor, Tensor]:
    """Return the equivalent weight and bias for pixels from 0 to 255. This saves two passes over the frames.

    With a `standardizer` they are for the result of its `subtract_mean`, as a bias cannot vary with the position.
    """
    if standardizer:
        return convolution.weight / standardizer.std, convolution.bias  # type: ignore[return-value]
    weight = convolution.weight / _PIXEL_SCALE
    return weight, convolution.bias - _PIXEL_MEAN * weight.sum((1, 2, 3))  # type: ignore[operator]


def _apply_input_convolution(
    convolution: nn.Conv2d, frames: Tensor, pooling_factor: int = 1, standardizer: FrameStandardizer | None = None
) -> Tensor:
    """Apply normalization, average pooling by `pooling_factor`, `convolution` and a ReLU to uint8 `frames`."""
    weight, bias = fold_pixel_normalization(convolution, standardizer)
    if pooling_factor > 1:  # Upsampling the kernel is cheaper than downsampling the frames.
        weight = functional.interpolate(weight, scale_factor=pooling_factor) / pooling_factor**2
    stride = convolution.stride[0] * pooling_factor
    pixels = standardizer.subtract_mean(frames) if standardizer else frames.float()
    return functional.conv2d(pixels.permute(0, 3, 1, 2), weight, bias, stride).relu_()


class PlainEncoder(Encoder):
    """Convolutions followed by dense layers. With no padding and no hidden layers it is Ha's VAE encoder.

    It accepts frames of `encoder_size` pixels a side, or of `frame_size`, which it average-pools to `encoder_size`.
    Raises `MindseyeError` if a convolution's output would be empty.
    """

    def __init__(self, architecture: VisionArchitecture, frame_size: int) -> None:
        super().__init__(architecture.latents)
        self.standardizer = FrameStandardizer(frame_size) if architecture.standardize_frames else None
        self.convolutions = nn.ModuleList()
        self._input_size = int(architecture.encoder_size)
        channels = 3
        output_size = self._input_size
        max_layer_activations = 3 * frame_size**2
        pooling_factor = frame_size // self._input_size
        layer_settings = architecture.conv_channels, architecture.conv_kernels, architecture.conv_strides
        for output_channels, kernel_size, stride in zip(*layer_settings, strict=True):
            if not self.convolutions:
                kernel_size //= pooling_factor
                stride //= pooling_factor
            padding = max(kernel_size - stride + 1, 0) // 2 if self.convolutions and architecture.conv_padding else 0
            self.convolutions.append(nn.Conv2d(channels, output_channels, kernel_size, stride, padding))
            channels = output_channels
            output_size = (output_size + 2 * padding - kernel_size) // stride + 1
            self.activation_count += channels * output_size**2
            max_layer_activations = max(max_layer_activations, channels * output_size**2)
            if output_size < 1:
                raise MindseyeError(
                    f"conv_kernels={architecture.conv_kernels} and conv_strides={architecture.conv_strides} give "
                    f"output size {output_size} for frame_size={frame_size}; expected at least 1"
                )
        self.convolutions.to(memory_format=torch.channels_last)
        self.batch_size = max(self.batch_size * 3 * frame_size**2 // max_layer_activations, 1)
        is_gqn = architecture.vision == "gqn"
        hidden_size = architecture.encoder_hidden
        feature_count = channels * output_size**2
        self.dense = nn.Linear(feature_count, hidden_size) if hidden_size else None
        self.pose = nn.Linear(POSE_SIZE, hidden_size, bias=False) if is_gqn else None
        self.second = nn.Linear(hidden_size, hidden_size) if hidden_size else None
        self.output = nn.Linear(hidden_size or feature_count, self.latents * (1 if is_gqn else 2))

    def forward(self, frames: Tensor, poses: Tensor | None = None) -> Tensor:
        """See `Encoder.forward`. A GQN's relative `poses` are (batch, 4), and default to the identity pose."""
        first_convolution, *later_convolutions = self.convolutions
        pooling_factor = frames.shape[1] // self._input_size
        features = _apply_input_convolution(first_convolution, frames, pooling_factor, self.standardizer)  # type: ignore[arg-type]
        for convolution in later_convolutions:
            features = convolution(features).relu_()
        hidden = features.permute(0, 2, 3, 1).flatten(1)
        if self.dense and self.second:
            hidden = self.dense(hidden)
            if self.pose:
                hidden = hidden + self.pose(create_identity_pose(self.whitening) if poses is None else poses)
            hidden = self.second(hidden.relu_()).relu_()
        return self.output(hidden)


class PoolEncoder(Encoder):
    """The GQN paper's pool encoder (the thesis' Figure 3.4): two residual blocks, with the pose input between them."""

    batch_size = 16

    def __init__(self, channels: int, latents: int, pose_size: int = POSE_SIZE) -> None:
        super().__init__(latents)
        block_channels = channels // 2
        self.activation_count = 4 * channels * (FRAME_SIZE // 2) ** 2
        self.first = nn.Conv2d(3, channels, 2, 2)
        self.block = create_grid_convolution(channels, block_channels, 3)
        self.skip = create_grid_convolution(channels, block_channels, 1)
        self.halve = nn.Conv2d(block_channels, channels, 2, 2)
        self.posed_block = create_grid_convolution(channels + pose_size, block_channels, 3)
        self.posed_skip = create_grid_convolution(channels + pose_size, block_channels, 1)
        self.widen = create_grid_convolution(block_channels, channels, 3)
        self.output = create_grid_convolution(channels, latents, 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, frames: Tensor, poses: Tensor | None = None) -> Tensor:
        """See `Encoder.forward`. The relative `poses` are (batch, pose_size), and default to the identity pose."""
        features = _apply_input_convolution(self.first, frames)
        features = self.halve(self.skip(features).add_(self.block(features).relu_())).relu_()
        poses = create_identity_pose(self.whitening)[None] if poses is None else poses
        tiled_poses = poses[..., None, None].expand(-1, -1, *features.shape[2:])
        block = _convolve_with_poses(self.posed_block, features, tiled_poses)
        skip = _convolve_with_poses(self.posed_skip, features, tiled_poses)
        return self.output(self.widen(skip.add_(block.relu_())).relu_()).relu_().mean((2, 3), dtype=torch.float32)


def _convolve_with_poses(convolution: nn.Conv2d, features: Tensor, tiled_poses: Tensor) -> Tensor:
    """Return `convolution(torch.cat([features, tiled_poses], 1))`, as the sum of two convolutions.

    The concatenation is slow to create, and its channel count is inefficient for the convolution kernels.
    """
    feature_weight, pose_weight = convolution.weight.split([features.shape[1], tiled_poses.shape[1]], 1)
    tiled_poses = tiled_poses.contiguous(memory_format=torch.channels_last)
    return functional.conv2d(features, feature_weight, padding=convolution.padding).add_(
        functional.conv2d(tiled_poses, pose_weight, convolution.bias, padding=convolution.padding)
    )


def build_encoder(architecture: VisionArchitecture, frame_size: int) -> Encoder:
    """Return a `PoolEncoder` if `architecture.pool_channels` is nonzero, and otherwise a `PlainEncoder`."""
    if architecture.pool_channels:
        return PoolEncoder(architecture.pool_channels, architecture.latents)
    return PlainEncoder(architecture, frame_size)

"""Convolutional DRAW, the GQN's decoder: one recurrent loop, with either compact cells or the thesis' cells."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from mindseye.config.settings import Settings
from mindseye.models.encoder import POSE_SIZE
from mindseye.models.pixels import GridProjection, create_grid_convolution, get_patch_size


def compute_gaussian_kl(mean: Tensor, sigma: Tensor, prior_mean: Tensor, prior_sigma: Tensor) -> Tensor:
    """Return the elementwise KL divergence of N(mean, sigma^2) from N(prior_mean, prior_sigma^2)."""
    sigma_ratio = sigma / prior_sigma
    return 0.5 * (sigma_ratio**2 + ((mean - prior_mean) / prior_sigma) ** 2 - 1) - sigma_ratio.log()


def _compute_mean_and_sigma(parameters: Tensor) -> tuple[Tensor, Tensor]:
    mean, raw_sigma = parameters.float().chunk(2, 1)
    return mean, functional.softplus(raw_sigma + 0.5) + 1e-4


def _apply_lstm_gates(gates: Tensor, cell: Tensor | None, has_forget_gate: bool) -> tuple[Tensor, Tensor]:
    """Return a convolutional LSTM's next hidden and cell states. A `cell` of None is zero."""
    # Channel slices of a channels-last tensor have short rows, which are slow, so one sigmoid precedes the split.
    *forget_gate, input_gate, output_gate, candidate = gates.sigmoid().chunk(3 + has_forget_gate, 1)
    update = input_gate * (2 * candidate - 1)  # 2 sigmoid(x) - 1 is tanh(x / 2).
    cell = update if cell is None else forget_gate[0] * cell + update
    return output_gate * (2 * (2 * cell).sigmoid() - 1), cell  # `torch.tanh` is ten times slower on some CPUs.


class _DrawState(NamedTuple):
    """The outputs of a DRAW step that the next step reads."""

    canvas: Tensor
    generator_hidden: Tensor
    inference_hidden: Tensor


class Draw(nn.Module):
    """The loop over DRAW steps. Subclasses supply the layers and the gate computations.

    The initial state is zero, so it is represented by None, and the first step skips the terms that depend on it.
    """

    step_count: int
    grid_size: int
    """The height and width of the LSTMs' feature maps."""
    patch_grid_size: int
    """The `grid_size` of `to_patches` for targets and outputs."""
    has_forget_gate = True
    """False if the forget gate is not computed, because a single step has no previous cell state."""
    first_prior: Tensor
    prior: nn.Module
    posterior: nn.Module
    write: nn.Module
    generator_state: nn.Module

    def _compute_conditioning(self, query: Tensor) -> Tensor:
        """Return the LSTMs' input from `query`, which is the same at every step."""
        raise NotImplementedError

    def _compute_inference_gates(self, conditioning: Tensor, target: Tensor, state: _DrawState | None) -> Tensor:
        raise NotImplementedError

    def _compute_generator_gates(self, conditioning: Tensor, sample: Tensor) -> Tensor:
        raise NotImplementedError

    def _decode_canvas(self, canvas: Tensor) -> Tensor:
        return canvas

    def forward(self, query: Tensor, target: Tensor | None, rng: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """Return the decoded frames, in the format of `to_patches`, and the KL divergence summed over the batch.

        `query` is (batch, latents + 4): the scene representation and the query pose. DRAW's latents are sampled from
        the posterior given the patches `target`, or from the prior if that is None. If `rng` is None they are the
        distribution's means.
        """
        conditioning = self._compute_conditioning(query)
        canvas = inference_hidden = kl = query.new_zeros(())
        state: _DrawState | None = None
        generator_cell = inference_cell = None
        for _ in range(self.step_count):
            # The prior depends on the state before this step's sample, in training as in generation.
            prior = _compute_mean_and_sigma(self.prior(state.generator_hidden) if state else self.first_prior)
            mean, sigma = prior
            if target is not None:
                inference_hidden, inference_cell = _apply_lstm_gates(
                    self._compute_inference_gates(conditioning, target, state), inference_cell, self.has_forget_gate
                )
                mean, sigma = _compute_mean_and_sigma(self.posterior(inference_hidden))
                kl = kl + compute_gaussian_kl(mean, sigma, *prior).sum()
            shape = len(query), self.grid_size, self.grid_size, mean.shape[1]
            noise = torch.randn(shape, generator=rng, device=rng.device) if rng else mean.new_zeros(shape)
            sample = mean + sigma * noise.to(query.device).permute(0, 3, 1, 2)
            gates = self._compute_generator_gates(conditioning, sample)
            if state:
                gates = gates + self.generator_state(state.generator_hidden)
            generator_hidden, generator_cell = _apply_lstm_gates(gates, generator_cell, self.has_forget_gate)
            canvas = canvas + self.write(generator_hidden) if state else self.write(generator_hidden)
            state = _DrawState(canvas, generator_hidden, inference_hidden)
        return self._decode_canvas(canvas).float(), kl


class CompactDraw(Draw):
    """An MLP projects the query to feature maps, and each step adds its output directly to the pixels."""

    def __init__(self, settings: Settings, frame_size: int) -> None:
        super().__init__()
        self.step_count = settings.draw_steps
        self.grid_size = self.patch_grid_size = settings.decoder_grid
        generator_channels = settings.decoder_channels
        inference_channels = settings.inference_channels
        latent_channels = settings.draw_latents
        kernel_size = settings.decoder_kernel
        patch_size = get_patch_size(frame_size, self.grid_size)
        self.layout = GridProjection(settings.latents + POSE_SIZE, settings)
        self.first_prior = nn.Parameter(torch.zeros(1, 2 * latent_channels, 1, 1))
        self.generator_input = create_grid_convolution(
            self.layout.channels + latent_channels, 4 * generator_channels, kernel_size
        )
        self.write = create_grid_convolution(generator_channels, patch_size, 1)
        self.read = create_grid_convolution(patch_size, inference_channels, 1)
        self.inference_input = create_grid_convolution(
            self.layout.channels + inference_channels, 4 * inference_channels, kernel_size
        )
        self.posterior = create_grid_convolution(inference_channels, 2 * latent_channels, kernel_size)
        self.has_forget_gate = self.step_count > 1
        if self.step_count > 1:
            self.prior = create_grid_convolution(generator_channels, 2 * latent_channels, kernel_size)
            self.generator_state = create_grid_convolution(generator_channels, 4 * generator_channels, kernel_size)
            self.inference_state = create_grid_convolution(
                generator_channels + inference_channels, 4 * inference_channels, kernel_size
            )

    def _compute_conditioning(self, query: Tensor) -> Tensor:
        return self.layout(query)

    def _compute_inference_gates(self, conditioning: Tensor, target: Tensor, state: _DrawState | None) -> Tensor:
        residual = target - state.canvas if state else target
        gates = self._compute_gates(self.inference_input, conditioning, self.read(residual))
        if state:
            gates = gates + self.inference_state(torch.cat([state.generator_hidden, state.inference_hidden], 1))
        return gates

    def _compute_generator_gates(self, conditioning: Tensor, sample: Tensor) -> Tensor:
        return self._compute_gates(self.generator_input, conditioning, sample)

    def _compute_gates(self, convolution: nn.Conv2d, *inputs: Tensor) -> Tensor:
        assert convolution.bias is not None
        first_channel = 0 if self.has_forget_gate else convolution.out_channels // 4
        weight, bias = convolution.weight[first_channel:], convolution.bias[first_channel:]
        return functional.conv2d(torch.cat(inputs, 1), weight, bias, padding=convolution.padding)


class _TiledQueryGates(nn.Module):
    """The term of an LSTM's gates that comes from the representation and the query pose, each tiled over the grid."""

    def __init__(self, query_sizes: list[int], channels: int, kernel_size: int, grid_size: int) -> None:
        super().__init__()
        self._query_sizes = query_sizes
        self._tile_size = min(kernel_size, grid_size)
        self._grid_size = grid_size
        self.parts = nn.ModuleList(create_grid_convolution(size, 4 * channels, kernel_size) for size in query_sizes)
        # The forget gate's initial bias is 1 higher.
        self.parts[0].bias.data[:channels] += 1  # type: ignore[index, operator]

    def forward(self, query: Tensor) -> Tensor:
        # An output depends only on its distance to the border, so one tile of the kernel's size contains every value.
        tiles = query[..., None, None].expand(-1, -1, self._tile_size, self._tile_size).split(self._query_sizes, 1)
        gates = self.parts[0](tiles[0]) + self.parts[1](tiles[1])
        grid_indices = torch.arange(self._grid_size, device=query.device)
        tile_indices = torch.maximum(
            grid_indices.clamp(max=self._tile_size // 2), grid_indices - self._grid_size + self._tile_size
        )
        return gates[:, :, tile_indices[:, None], tile_indices].contiguous(memory_format=torch.channels_last)


class ThesisDraw(Draw):
    """The GQN paper's cells: a tiled query, and a canvas of features at the frame's resolution."""

    def __init__(self, settings: Settings, frame_size: int, pose_size: int = POSE_SIZE) -> None:
        super().__init__()
        self.step_count = settings.draw_steps
        self.grid_size = settings.decoder_grid
        self.patch_grid_size = frame_size
        generator_channels = settings.decoder_channels
        inference_channels = settings.inference_channels
        latent_channels = settings.draw_latents
        kernel_size = settings.decoder_kernel
        stride = frame_size // self.grid_size
        query_sizes = [settings.latents, pose_size]
        self._gate_channels = [4 * generator_channels, 4 * inference_channels]
        self.generator_query = _TiledQueryGates(query_sizes, generator_channels, kernel_size, self.grid_size)
        self.generator_input = create_grid_convolution(latent_channels, 4 * generator_channels, kernel_size)
        self.generator_state = create_grid_convolution(generator_channels, 4 * generator_channels, kernel_size)
        self.prior = create_grid_convolution(generator_channels, 2 * latent_channels, kernel_size)
        self.write = nn.ConvTranspose2d(generator_channels, generator_channels, stride, stride)
        self.colour = create_grid_convolution(generator_channels, 3, 1)  # The spelling is a stored weight key.
        self.inference_query = _TiledQueryGates(query_sizes, inference_channels, kernel_size, self.grid_size)
        self.inference_input = create_grid_convolution(inference_channels, 4 * inference_channels, kernel_size)
        self.inference_state = create_grid_convolution(generator_channels, 4 * inference_channels, kernel_size)
        self.read_target = nn.Conv2d(3, inference_channels, stride, stride, bias=False)
        self.read_canvas = nn.Conv2d(generator_channels, inference_channels, stride, stride, bias=False)
        self.posterior = create_grid_convolution(inference_channels, 2 * latent_channels, kernel_size)
        self.to(memory_format=torch.channels_last)

    @property
    def first_prior(self) -> Tensor:  # type: ignore[override]
        return self.prior.bias[None, :, None, None]  # type: ignore[index]

    def _compute_conditioning(self, query: Tensor) -> Tensor:
        return torch.cat([self.generator_query(query), self.inference_query(query)], 1)

    def _compute_inference_gates(self, conditioning: Tensor, target: Tensor, state: _DrawState | None) -> Tensor:
        gates = conditioning.split(self._gate_channels, 1)[1]
        features = self.read_target(target)
        if state:
            gates = gates + self.inference_state(state.generator_hidden)
            features = features + self.read_canvas(state.canvas) + state.inference_hidden
        return gates + self.inference_input(features)

    def _compute_generator_gates(self, conditioning: Tensor, sample: Tensor) -> Tensor:
        return conditioning.split(self._gate_channels, 1)[0] + self.generator_input(sample)

    def _decode_canvas(self, canvas: Tensor) -> Tensor:
        return self.colour(canvas)

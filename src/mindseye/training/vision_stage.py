"""The first stage: train the vision model, a GQN or a VAE."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from mindseye.config.seeds import Stream, create_rng
from mindseye.config.settings import FRAME_SIZE, Settings
from mindseye.envs.batched_env import ViewSampler
from mindseye.errors import MindseyeError
from mindseye.models.gqn import GQN
from mindseye.models.precision import autocast_if_supported
from mindseye.models.seeding import build_seeded_module, create_torch_generator
from mindseye.models.vae import VAE
from mindseye.models.vision import VisionFactory, VisionModel, build_custom_model
from mindseye.optimizers.adam import AdamOptimizer
from mindseye.rollout.devices import CPU, CUDA
from mindseye.storage.agent_file import load_weight_arrays
from mindseye.storage.files import Tree
from mindseye.storage.run_directory import RunDirectory
from mindseye.training.vision_diagnostics import compute_diagnostics

if TYPE_CHECKING:
    from mindseye.envs.cuda import CudaSimulator

_STEPS_PER_LOG_ROW = 50
_LARGE_DECODER_STEPS_PER_LOG_ROW = 5  # Its steps are slow, and a checkpoint can be saved only between log rows.
_WHITENING_BATCH_COUNT = 16
_WHITENING_BATCH_SIZE = 256
_STANDARDIZATION_SHARD = 1  # Of `Stream.WHITENING`, whose shard 0 samples the frames for whitening.
_DIAGNOSTICS_SHARD = 2
_DIAGNOSTICS_FRAME_COUNT = 256
_LARGE_DECODER_DIAGNOSTICS_FRAME_COUNT = 16
_MAX_GRADIENT_NORM = 1.0


def build_vision(settings: Settings, vision_factory: VisionFactory | None = None) -> VisionModel:
    """Return an untrained vision model, with weights seeded from `settings.seed`."""

    def build_model() -> VisionModel:
        model_class = GQN if settings.vision == "gqn" else VAE
        return build_custom_model(settings, vision_factory) or model_class(settings, FRAME_SIZE)

    return build_seeded_module(build_model, create_rng(settings.seed, Stream.VISION_INIT))


def load_vision(run_directory: RunDirectory, vision_factory: VisionFactory | None = None) -> VisionModel:
    """Return the run's vision model in evaluation mode.

    Raises `MindseyeError` if there is no vision checkpoint, or if its weights do not match the stored settings.
    """
    stored_config = run_directory.load_config()
    checkpoint = run_directory.load_checkpoint("vision")
    if not (stored_config and checkpoint):
        raise MindseyeError(f"{run_directory.path} is not a run directory with a vision model")
    _, settings = stored_config
    model = build_vision(settings, vision_factory)
    try:
        load_weight_arrays(model, checkpoint["state"]["weights"])
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:200]
        raise MindseyeError(f"the vision model in {run_directory.path} does not match its settings: {cause}") from None
    return model.eval()


class BaseVisionStage:
    """A `Stage` whose step is one gradient step. Subclasses implement `run_iteration` and the sampling methods.

    The shards of a batch run on `thread_pool`: threads share the weights, and torch and the kernels release the GIL.
    A `pose_estimator` is optimized together with the vision model.
    """

    name = "vision"
    best_agent = b""
    save_reconstructions: Callable[[bytes], None] | None = None
    """Receives a PNG file's content at the end of each round, before the round's checkpoint is saved."""

    def __init__(
        self,
        settings: Settings,
        thread_pool: Executor,
        device: torch.device,
        vision_factory: VisionFactory | None,
        pose_estimator: nn.Module | None = None,
    ) -> None:
        self._settings = settings
        self._thread_pool = thread_pool
        self._device = device
        self.model = build_vision(settings, vision_factory).to(device)
        self.completed_steps = 0
        self.total_steps = settings.vision_steps
        self.round_end_steps = [self.total_steps]
        """The value of `completed_steps` at the end of each round. The search runs between rounds."""
        module = nn.ModuleList([self.model, pose_estimator]) if pose_estimator else self.model
        muon_executor = thread_pool if settings.vision_optimizer == "muon" else None
        self._optimizer = AdamOptimizer(
            "vision_rate", module, settings.vision_rate, self.total_steps, _MAX_GRADIENT_NORM, muon_executor
        )
        self._shard_count = min(settings.vision_shards, settings.vision_batch) if device == CPU else 1
        # A custom model's `forward` may create its noise on the CPU, whatever its own device.
        self._noise_device = device if device == CUDA and not vision_factory else CPU

    def estimate_work(self, step_count: int) -> float:
        return step_count

    def prepare_round(self) -> None:
        """Collect the current round's training data, if there is any to collect."""

    def run_iteration(self) -> dict[str, float]:
        raise NotImplementedError

    def _train_one_log_row(self, stop_step: int) -> dict[str, float]:
        """Take the steps of one log row, or those that remain before `stop_step`, and return their metrics."""
        step_count = _STEPS_PER_LOG_ROW if self._settings.decoder == "compact" else _LARGE_DECODER_STEPS_PER_LOG_ROW
        steps = range(self.completed_steps, min(self.completed_steps + step_count, stop_step))
        if not steps.start and (standardizer := self.model.get_standardizer()):
            rng = create_rng(self._settings.seed, Stream.WHITENING, shard=_STANDARDIZATION_SHARD)
            standardizer.fit(self._sample_frames(rng, _WHITENING_BATCH_SIZE) for _ in range(_WHITENING_BATCH_COUNT))
        self.model.train()
        squared_error, kl = np.sum([self.train_step(step) for step in steps], 0).tolist()
        self.completed_steps = steps.stop
        scene_count = len(steps) * self._settings.vision_batch
        return {
            "pixel_error": 255 * math.sqrt(squared_error / scene_count / (3 * FRAME_SIZE**2)),
            "kl": kl / scene_count,
        }

    def _run_diagnostics(self) -> dict[str, float]:
        """Return the metrics that describe z, and pass the reconstruction image to `save_reconstructions`."""
        settings = self._settings
        rng = create_rng(settings.seed, Stream.WHITENING, shard=_DIAGNOSTICS_SHARD)
        is_compact = settings.decoder == "compact"
        frame_count = _DIAGNOSTICS_FRAME_COUNT if is_compact else _LARGE_DECODER_DIAGNOSTICS_FRAME_COUNT
        metrics, png_bytes = compute_diagnostics(self.model, self._sample_frames(rng, frame_count))
        if png_bytes and self.save_reconstructions:
            self.save_reconstructions(png_bytes)
        return metrics

    def train_step(self, step: int) -> tuple[float, float]:
        """Take one gradient step, and return the squared error and the KL divergence, each summed over the batch."""
        shard_results = self._thread_pool.map(partial(self._compute_shard_gradients, step), range(self._shard_count))
        shard_gradients, squared_errors, kls = zip(*shard_results, strict=True)
        self._optimizer.apply_gradients(step, shard_gradients)
        return sum(squared_errors), sum(kls)

    def _compute_shard_gradients(self, step: int, shard_index: int) -> tuple[Sequence[Tensor], float, float]:
        """Return the shard's gradients, squared error and KL divergence."""
        settings = self._settings
        rng = create_rng(settings.seed, Stream.VISION, step, shard_index)
        scene_count = len(range(shard_index, settings.vision_batch, self._shard_count))
        frames, poses, pose_loss = self._sample_batch(rng, scene_count, step)
        with autocast_if_supported(self._device, settings.bfloat16):
            squared_error, kl = self.model(frames, poses, create_torch_generator(rng, self._noise_device))
        sigma_change = settings.pixel_sigma - settings.first_pixel_sigma
        sigma = settings.first_pixel_sigma + sigma_change * step / self.total_steps
        standardizer = self.model.get_standardizer()
        scaled_error = squared_error / (standardizer.std[0] / 255) ** 2 if standardizer else squared_error
        negative_elbo = scaled_error / (2 * sigma**2) + kl
        gradients = self._optimizer.compute_gradients((negative_elbo + pose_loss) / settings.vision_batch)
        return gradients, squared_error.item(), kl.item()

    def _sample_batch(
        self, rng: np.random.Generator, scene_count: int, step: int
    ) -> tuple[Tensor, Tensor, Tensor | float]:
        """Return frames (scenes, views, height, width, 3), poses (scenes, views, 3) and the pose estimator's loss."""
        raise NotImplementedError

    def _sample_frames(self, rng: np.random.Generator, frame_count: int) -> Tensor:
        """Return independent frames of the training data, uint8 (frame_count, height, width, 3)."""
        raise NotImplementedError

    def _sample_view_count(self, step: int) -> int:
        """Return the views per scene, which are the same for every shard of `step`.

        Low counts are more probable, because they are cheaper and the agent encodes a single view.
        """
        view_counts = self.model.view_counts
        weights = 1 / np.arange(1, len(view_counts) + 1)
        rng = create_rng(self._settings.seed, Stream.VIEW_COUNT, step)
        return int(rng.choice(view_counts, p=weights / weights.sum()))

    def get_state(self) -> Tree:
        return self._optimizer.get_state()

    def load_state(self, state: Tree) -> None:
        self._optimizer.load_state(state)


class VisionStage(BaseVisionStage):
    """Trains on views from `view_sampler` in a single round, before the search."""

    def __init__(
        self,
        settings: Settings,
        view_sampler: ViewSampler | CudaSimulator,
        thread_pool: Executor,
        device: torch.device = CPU,
        vision_factory: VisionFactory | None = None,
    ) -> None:
        super().__init__(settings, thread_pool, device, vision_factory)
        self._view_sampler = view_sampler

    def run_iteration(self) -> dict[str, float]:
        metrics = self._train_one_log_row(self.total_steps)
        if self.completed_steps == self.total_steps:
            if self._settings.whiten_latents:
                self._fit_whitening()
            metrics |= self._run_diagnostics()
        return metrics

    def _sample_batch(
        self, rng: np.random.Generator, scene_count: int, step: int
    ) -> tuple[Tensor, Tensor, Tensor | float]:
        return *self._sample_views(rng, scene_count, self._sample_view_count(step)), 0.0

    def _sample_views(self, rng: np.random.Generator, scene_count: int, view_count: int) -> tuple[Tensor, Tensor]:
        frames, poses = self._view_sampler.sample_views(rng, scene_count, view_count, FRAME_SIZE)
        return torch.as_tensor(frames).to(self._device), torch.from_numpy(poses).to(self._device)

    def _sample_frames(self, rng: np.random.Generator, frame_count: int) -> Tensor:
        return self._sample_views(rng, frame_count, 1)[0][:, 0]

    def _fit_whitening(self) -> None:
        rng = create_rng(self._settings.seed, Stream.WHITENING)
        samples = (self._sample_frames(rng, _WHITENING_BATCH_SIZE) for _ in range(_WHITENING_BATCH_COUNT))
        encoder = self.model.encoder.eval()
        batches = (batch for frames in samples for batch in frames.split(2 * encoder.batch_size))
        encoder.fit_whitening(batches, self._settings.sample_latents)

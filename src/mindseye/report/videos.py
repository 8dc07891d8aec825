"""The panels of the thesis' Videos 4.1 to 4.8, and the sprite sheets of the query camera control.

A camera offset is (sideways, forward, rotation), in standard deviations of the training poses.
"""

import itertools
import math
from typing import NamedTuple, cast

import numpy as np
import torch

from mindseye.config.seeds import FIRST_TEST_SEED
from mindseye.envs.batched_env import Views, ViewSampler
from mindseye.models.gqn import GQN
from mindseye.report.inputs import Run
from mindseye.report.panels import DECODE_BATCH_SIZE, Panels, decode_latents, resize_image
from mindseye.rollout.results import Trajectory
from mindseye.rollout.video import get_decisions_per_second, run_observed_episode

SWEEP_FPS = 24
SLIDER_STEP_COUNTS = {"Sideways": 7, "Forward": 5, "Rotation": 9}
_PREVIEW_HEIGHT = 224
_MAX_OFFSET = 1.5
_CONTEXT_OFFSETS = np.array([(-0.8, -0.4, 0.6), (0.8, -0.4, -0.6), (-0.4, 0.6, -0.9), (0.4, 0.6, 0.9)])
_SWEEP_OFFSETS = _MAX_OFFSET * np.concatenate(
    [np.sin(np.linspace(0, 2 * np.pi, 48))[:, None] * axis for axis in np.eye(3)]
)
_CANDIDATE_SCENE_COUNT = 16


class Recording(NamedTuple):
    """One episode, with a frame and a preview for each decision."""

    frames: np.ndarray
    """The agent's observations."""
    previews: list[np.ndarray]
    """From `BatchedEnv.render_preview`."""
    trajectory: Trajectory
    fps: float


def record_test_episode(run: Run) -> Recording:
    """Run the agent on the first test seed."""
    frames = []
    previews = []

    def capture_frames() -> None:
        frames.append(run.env.render_frames(np.zeros(1, int), run.agent.interface.frame_size)[0])
        previews.append(resize_image(run.env.render_preview(0), _PREVIEW_HEIGHT))

    trajectory = run_observed_episode(run.agent, run.env, FIRST_TEST_SEED, capture_frames).trajectories[0]
    return Recording(np.array(frames), previews, trajectory, get_decisions_per_second(run.agent, run.env))


def _render_heatmaps(values: np.ndarray, limit: float) -> np.ndarray:
    """Render `values` (time, features) as square images, from black at `-limit` to red at `limit`."""
    side_length = math.ceil(math.sqrt(values.shape[1]))
    pixels = np.full((len(values), side_length * side_length, 3), 90, np.uint8)
    pixels[:, : values.shape[1]] = (127.5 * (1 + values / limit)).clip(0, 255)[..., None] * (1, 0, 0)
    return pixels.reshape(-1, side_length, side_length, 3)


def _render_example_scene(run: Run, offsets: np.ndarray) -> Views:
    """Render `offsets` in the candidate scene whose context views differ most. The choice ignores the model."""

    def render_scene(scene_index: int, view_offsets: np.ndarray) -> Views:
        rng = np.random.default_rng(FIRST_TEST_SEED + scene_index)
        frame_size = run.agent.interface.frame_size
        return cast(ViewSampler, run.env).sample_views(rng, 1, len(view_offsets), frame_size, view_offsets)

    best_index = max(
        range(_CANDIDATE_SCENE_COUNT), key=lambda index: render_scene(index, _CONTEXT_OFFSETS).frames.std(1).mean()
    )
    return Views(*(array[0] for array in render_scene(best_index, offsets)))


def predict_views(run: Run, query_offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return one image of the context views, then the true and the predicted frames of `query_offsets` (queries, 3)."""
    context_count = min(len(_CONTEXT_OFFSETS), run.settings.context_views)
    offsets = np.concatenate([_CONTEXT_OFFSETS[:context_count], query_offsets])
    frames, poses = map(torch.from_numpy, _render_example_scene(run, offsets))
    predictions = [
        cast(GQN, run.vision).imagine(
            frames[:context_count].expand(len(query_poses), -1, -1, -1, -1),
            torch.cat([poses[:context_count].expand(len(query_poses), -1, -1), query_poses[:, None]], 1),
        )
        for query_poses in poses[context_count:].split(DECODE_BATCH_SIZE)
    ]
    context_frames = np.zeros((len(_CONTEXT_OFFSETS), *frames.shape[1:]), np.uint8)
    context_frames[:context_count] = frames[:context_count].numpy()
    return build_sprite_sheet(context_frames, 2), frames[context_count:].numpy(), torch.cat(predictions).numpy()


def build_sprite_sheet(frames: np.ndarray, column_count: int) -> np.ndarray:
    """Tile `frames` in row-major order. Their count must be a multiple of `column_count`."""
    return np.vstack([np.hstack(row) for row in frames.reshape(-1, column_count, *frames.shape[1:])])


def compute_slider_offsets() -> np.ndarray:
    """Return the offsets (combinations, 3) of all slider positions, with the last slider varying fastest.

    The rotation is negated, so that moving its slider to the right rotates the camera to the right.
    """
    slider_values = (np.linspace(-_MAX_OFFSET, _MAX_OFFSET, count) for count in SLIDER_STEP_COUNTS.values())
    return np.array(list(itertools.product(*slider_values))) * (1, 1, -1)


def build_query_panels(run: Run) -> Panels:
    """Return the context, the ground truth and the GQN's prediction during the camera sweep."""
    context_image, true_frames, predicted_frames = predict_views(run, _SWEEP_OFFSETS)
    return {"Context views": [context_image], "Ground truth": true_frames, "GQN prediction": predicted_frames}


@torch.no_grad()
def _build_reconstruction_panels(run: Run, frames: np.ndarray, latents: torch.Tensor) -> Panels:
    centered_latents = latents.numpy() - latents.numpy().mean()
    return {
        "Observation": frames,
        f"{run.vision_name} reconstruction": decode_latents(run.vision, latents),
        f"{run.vision_name} z": _render_heatmaps(centered_latents, 2 * centered_latents.std() + 1e-9),
    }


@torch.no_grad()
def build_sweep_panels(run: Run) -> Panels:
    """Return the observation, its reconstruction and its latents during the camera sweep."""
    frames = _render_example_scene(run, _SWEEP_OFFSETS).frames
    return _build_reconstruction_panels(run, frames, run.agent.encode_frames(frames))


def build_episode_panels(run: Run, recording: Recording) -> Panels:
    """Return the observation, its reconstruction and its latents during `recording`."""
    return _build_reconstruction_panels(run, recording.frames, torch.from_numpy(recording.trajectory.latents))


@torch.no_grad()
def build_memory_panels(run: Run, recording: Recording) -> tuple[Panels, Panels]:
    """Return the panels of the memory's predictions, and those of its hidden state."""
    memory = run.agent.memory
    assert memory
    latents = torch.from_numpy(recording.trajectory.latents)
    actions = torch.from_numpy(recording.trajectory.actions)
    hidden = memory.compute_hidden_states(latents[:, None], actions[:, None])[:, 0]
    predicted_latents = memory.predict(latents, hidden).mean()
    prediction_panels = {
        "Observation": recording.frames,
        f"{run.vision_name} reconstruction": decode_latents(run.vision, latents),
        f"Prediction, {run.settings.delta} ahead": decode_latents(run.vision, predicted_latents),
    }
    hidden_state_panels = {
        "Observation": recording.frames,
        f"Hidden state ({run.vision_name})": _render_heatmaps(hidden.numpy(), 0.5),
    }
    return prediction_panels, hidden_state_panels

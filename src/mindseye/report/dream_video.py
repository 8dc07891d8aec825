"""A video of a real episode beside the memory's dreams of it."""

from pathlib import Path

import numpy as np
import torch

from mindseye.envs.env_config import EnvConfig
from mindseye.envs.registry import create_batched_env
from mindseye.errors import MindseyeError
from mindseye.models.agent import Agent
from mindseye.report.panels import Panels, compose_panels, decode_latents
from mindseye.rollout.dream_env import DreamEnv, compute_dream_start_states
from mindseye.rollout.loop import run_rollout
from mindseye.rollout.video import get_decisions_per_second, open_video_writer, run_observed_episode
from mindseye.storage.run_directory import RunDirectory
from mindseye.training.vision_stage import load_vision

_PANEL_HEIGHT = 320


def record_dream_video(
    agent: Agent, run_directory: RunDirectory, env_config: EnvConfig, seed: int, output_path: Path
) -> float:
    """Write an MP4 to `output_path`, and return the real episode's return.

    Each dream starts from a state of the real episode, and then runs open-loop for `dream_length` decisions.
    Raises `MindseyeError` unless `run_directory` is a run that was trained in a dream.
    """
    if not agent.architecture.dream or not run_directory.is_run() or not (stored_config := run_directory.load_config()):
        raise MindseyeError(
            "--dream needs the directory of a run trained with --preset dream; an agent file has no decoder"
        )
    _, settings = stored_config
    dream_length = settings.dream_length
    env = create_batched_env(env_config, agent.interface)
    frames = []

    def capture_frame() -> None:
        frames.append(env.render_frames(np.zeros(1, int), agent.interface.frame_size)[0])

    result = run_observed_episode(agent, env, seed, capture_frame)
    start_points = [(result.trajectories[0], decision) for decision in range(0, len(frames), dream_length)]
    start_states = compute_dream_start_states(agent, start_points, dream_length)
    dream_env = DreamEnv(agent, start_states._replace(prediction_residuals=0 * start_states.prediction_residuals))
    start_indices = np.arange(len(start_states.latents))
    controllers = np.tile(agent.weights.numpy(), (len(start_indices), 1))
    dreams = run_rollout(agent, dream_env, controllers, start_indices, record=True).trajectories
    latents = torch.from_numpy(np.concatenate([trajectory.latents for trajectory in dreams])[: len(frames)])
    panels: Panels = {
        "Environment": frames,
        f"Dream, reset every {dream_length} decisions": decode_latents(load_vision(run_directory), latents),
    }
    with open_video_writer(output_path, get_decisions_per_second(agent, env)) as add_frame:
        for frame in compose_panels(panels, height=_PANEL_HEIGHT):
            add_frame(frame)
    return result.returns.item()

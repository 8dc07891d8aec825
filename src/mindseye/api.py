"""The public functions. Each imports PyTorch only when it is called."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mindseye.config.compute import create_compute_options
from mindseye.config.seeds import FIRST_TEST_SEED, MAX_SEED
from mindseye.conversion import convert_integer, convert_path
from mindseye.log import logger

if TYPE_CHECKING:
    from mindseye.models.agent import Agent
    from mindseye.models.vision import VisionFactory, VisionModel

MAX_EPISODES = 1_000_000

EnvSource = str | Callable[..., Any]
"""The name of a built-in environment, a Gymnasium id, or a factory that returns a Gymnasium environment."""
LayoutPaths = Sequence[str | Path] | None


def train(
    env: EnvSource,
    out: str | Path,
    *,
    preset: str | None = None,
    config: str | Path | None = None,
    env_arguments: Mapping[str, Any] | None = None,
    layouts: LayoutPaths = None,
    generated: bool = False,
    vision_from: str | Path | None = None,
    vision_model: "VisionFactory | None" = None,
    workers: int | None = None,
    device: str = "auto",
    cluster: str | None = None,
    simulate_on_gpu: bool = False,
    **settings: Any,
) -> "Agent":
    """Train an agent, or resume the run in `out`, as `mindseye train` does.

    Worker processes are spawned, so a script must call this under `if __name__ == "__main__":`. To resume a run, pass
    its original settings or none; only `generations` may change.

    Args:
        env: The name of a built-in environment (such as "racing" or "maze"), a Gymnasium id, or a factory that
            returns a Gymnasium environment.
        out: The run directory, which receives the settings, checkpoints, metrics, agent and test score.
        preset: The name of a set of default settings, such as "smoke" or "thesis". None selects "default" for a new
            run.
        config: The path of a TOML file of settings, which override the preset.
        env_arguments: Keyword arguments for a Gymnasium environment or a factory. They must be JSON-serializable.
        layouts: For the maze, the paths of the layout files to train on.
        generated: For the maze, whether to train on generated layouts. It cannot be combined with `layouts`.
        vision_from: A run directory whose trained vision model and vision settings are reused.
        vision_model: A `VisionModel` subclass, or a function from the number of latents to a `VisionModel`, to train
            instead of the GQN or VAE. It is not stored, so pass it again to resume or load the run.
        workers: The number of worker processes. None uses every available core, as far as memory allows.
        device: "cpu", "cuda" or "auto", which uses a GPU only to train with `decoder="thesis"`.
        cluster: The address of a Dask scheduler whose workers run the episodes.
        simulate_on_gpu: Whether to require that episodes run on a CUDA GPU.
        **settings: Fields of `Settings`, such as `seed=1` or `vision="vae"`. They override `config` and the preset.

    Returns:
        The trained agent, as `load(out)` returns it.

    Raises:
        MindseyeError: If an argument or setting is invalid, `out` contains a run with different settings or is locked
            by another process, or training cannot continue.
    """
    from mindseye.envs.selection import EnvSelection
    from mindseye.training.plan import plan_run
    from mindseye.training.run import execute_run

    compute_options = create_compute_options(workers, device, cluster, simulate_on_gpu)
    env_selection = EnvSelection(env, layouts, generated, env_arguments)
    vision_source = None if vision_from is None else convert_path("vision_from", vision_from)
    config_path = None if config is None else convert_path("config", config)
    plan = plan_run(env_selection, convert_path("out", out), settings, preset, vision_source, vision_model, config_path)
    execute_run(plan, compute_options)
    return load(out, vision_model)


def load(agent: str | Path, vision_model: "VisionFactory | None" = None) -> "Agent":
    """Load a trained agent on the CPU.

    Args:
        agent: A run directory, an agent file, or the name of a shipped agent, such as "racing-gqn". An existing path
            takes precedence over a shipped agent of the same name.
        vision_model: The `vision_model` that was passed to `train`, if any.

    Returns:
        The agent. Call its `reset` at the start of each episode and its `act` on every observation.

    Raises:
        MindseyeError: If `agent` does not exist, is corrupt or has a newer format, or if `vision_model` does not match
            the agent.
    """
    from mindseye.storage.agent_file import load_agent

    return load_agent(agent, vision_model)


def load_vision(run: str | Path, vision_model: "VisionFactory | None" = None) -> "VisionModel":
    """Load a run's vision model on the CPU, including the decoder, which an agent file omits.

    Args:
        run: A run directory with a vision checkpoint.
        vision_model: The `vision_model` that was passed to `train`, if any.

    Returns:
        The `GQN`, `VAE` or custom model, in evaluation mode. `decode` maps latents to frames, and a GQN's `imagine`
        predicts new views.

    Raises:
        MindseyeError: If `run` has no valid vision checkpoint, or `vision_model` does not match the run.
    """
    from mindseye.storage.run_directory import RunDirectory
    from mindseye.training.vision_stage import load_vision

    return load_vision(RunDirectory(convert_path("run", run)), vision_model)


def evaluate(
    agent: "str | Path | Agent",
    *,
    env: EnvSource | None = None,
    env_arguments: Mapping[str, Any] | None = None,
    episodes: int = 100,
    seed: int = FIRST_TEST_SEED,
    layouts: LayoutPaths = None,
    generated: bool = False,
    workers: int | None = None,
    device: str = "auto",
    cluster: str | None = None,
    simulate_on_gpu: bool = False,
) -> dict[str, Any]:
    """Run an agent for a number of episodes and return its score, as `mindseye evaluate --json` prints it.

    Worker processes are spawned, so a script must call this under `if __name__ == "__main__":`.

    Args:
        agent: An `Agent`, or a path or name that `load` accepts. Load an agent with a custom vision model first.
        env: The environment, in any form that `train` accepts. None selects the agent's training environment.
        env_arguments: Keyword arguments for a Gymnasium environment or a factory. In the training environment they
            are merged into the stored arguments.
        episodes: The number of episodes, from 1 to 1,000,000.
        seed: The seed of the first episode; episode `i` has `seed + i`. Training and validation never use the default,
            1,000,000,000, or any higher seed.
        layouts: For the maze, the paths of the layout files to evaluate on.
        generated: For the maze, whether to evaluate on generated layouts. It cannot be combined with `layouts`.
        workers: The number of worker processes. None uses every available core, as far as memory allows.
        device: "cuda" runs the episodes on the GPU if the environment supports that. "cpu" and "auto" use the CPU.
        cluster: The address of a Dask scheduler whose workers run the episodes.
        simulate_on_gpu: Whether to require that episodes run on a CUDA GPU.

    Returns:
        A JSON-serializable dict. `returns` lists the episode returns, and `mean`, `std`, `median` and `ci95` (the
        half-width of the mean's 95% confidence interval) summarize them. It also has `env`, `episodes`, `seed`,
        `test_seeds` (True if all seeds are held out), `baselines` (the scores of scripted policies on the same seeds)
        and the mean of each outcome that the environment reports.

    Raises:
        MindseyeError: If an argument is invalid, the agent cannot be loaded, or its observations or actions are
            incompatible with the environment.
    """
    from mindseye.envs.registry import create_batched_env, describe_env
    from mindseye.envs.selection import EnvSelection
    from mindseye.models.agent import Agent
    from mindseye.rollout.devices import choose_devices, describe_devices
    from mindseye.rollout.evaluation import score_agent
    from mindseye.rollout.workers import open_worker_pool

    first_seed = convert_integer("seed", seed, 0, MAX_SEED)
    seeds = first_seed + np.arange(convert_integer("episodes", episodes, 1, MAX_EPISODES))
    agent = agent if isinstance(agent, Agent) else load(agent)
    env_config = EnvSelection(env, layouts, generated, env_arguments).resolve(agent.env_config, merge_arguments=True)
    env_description = describe_env(env_config, agent.interface, create_batched_env(env_config, agent.interface))
    compute_options = create_compute_options(workers, device, cluster, simulate_on_gpu)
    devices = choose_devices(compute_options, env_config.env)
    with open_worker_pool(compute_options, devices) as pool:
        logger.info(env_description)
        logger.info(describe_devices(devices, pool.workers, cluster))
        return score_agent(agent, env_config, seeds, pool)

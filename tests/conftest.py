import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import msgspec
import pytest
from filelock import FileLock

from mindseye.cli import main
from mindseye.rollout.workers import limit_to_one_thread
from mindseye.storage.run_directory import RunDirectory

CLI_COMMAND = [sys.executable, "-m", "mindseye"]
HEADLESS_ENVIRON = {name: value for name, value in os.environ.items() if name not in ("DISPLAY", "WAYLAND_DISPLAY")}
DMLAB_RECORDINGS = Path(os.environ.get("DMLAB_RECORDINGS", Path(__file__).parents[2] / "shared/data/dmlab"))
TINY_SETTINGS = {
    **{"vision_steps": 60, "vision_batch": 4, "memory_generations": 3, "memory_updates": 2, "memory_batch": 2},
    **{"generations": 4, "population": 4, "pool": 4, "trials": 2, "scout_every": 2, "scout_episodes": 4},
    **{"validate_every": 2, "validation_episodes": 2, "test_episodes": 2, "repeat": 8, "patience": 8},
}
"""A short run with the default networks."""
MINIMAL_SETTINGS = {
    **{"vision_steps": 2, "vision_batch": 2, "replay_frames": 16, "whiten_latents": False, "latents": 4},
    **{"encoder_hidden": 8, "decoder_hidden": 8, "memory_size": 4, "memory_generations": 1, "memory_updates": 1},
    **{"generations": 2, "population": 4, "pool": 2, "first_trials": 1, "trials": 1, "sigma": 0.5},
    **{"validate_every": 1, "validation_episodes": 2, "test_episodes": 2},
}
"""A shorter run with small networks, for tests that do not depend on learning."""
TINY_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in TINY_SETTINGS.items()]
DREAM_FLAGS = "--preset=dream", "--real-every=2", "--first-trials=2", "--dream-length=6", "--memory-window=12"
ONLINE_VISION_FLAGS = "--poses=estimated", "--vision-rounds=2", "--replay-frames=100"

requires_box2d = pytest.mark.skipif(
    not importlib.util.find_spec("Box2D"), reason="Box2D is not installed: building it needs a C++ compiler"
)


class RunResults(NamedTuple):
    """The deterministic outputs of a run."""

    metrics: list[dict]
    """The rows of metrics.jsonl, with `seconds` set to 0."""
    last_population_bytes: bytes
    agent_bytes: bytes


def read_run_results(run_directory):
    lines = (run_directory / "metrics.jsonl").read_text().splitlines()
    history = RunDirectory(run_directory).load_checkpoint("search")["state"]["evolution"]["history"]
    return RunResults(
        metrics=[json.loads(line) | {"seconds": 0} for line in lines],
        last_population_bytes=history[-1][0].tobytes(),
        agent_bytes=(run_directory / "agent.safetensors").read_bytes(),
    )


def train_tiny_run(run_directory, *flags, workers=1):
    """Train in racing with `TINY_FLAGS` and then `flags`, and return the `RunResults`."""
    main(["train", "racing", "--out", str(run_directory), f"--workers={workers}", *TINY_FLAGS, *flags])
    return read_run_results(run_directory)


def get_train_arguments(run_directory, settings):
    """Write `settings` to a file beside `run_directory`, and return the arguments that train BrightHalf-v0 with it."""
    config_path = run_directory.with_suffix(".toml")
    config_path.write_bytes(msgspec.toml.encode(settings))
    return ["train", "BrightHalf-v0", "--out", str(run_directory), "--config", str(config_path), "--workers=1"]


def get_cli_error(*arguments):
    """Assert that the command exits with a one-line error message, and return that."""
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    message = exit_info.value.code
    assert isinstance(message, str) and "\n" not in message
    return message


def run_cli(*arguments, **options):
    """Run the command in a subprocess with no display. `options` go to `subprocess.run`."""
    options.setdefault("env", HEADLESS_ENVIRON)
    return subprocess.run([*CLI_COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)


def read_directory_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True, scope="session")
def _limit_to_one_thread():
    with limit_to_one_thread():
        yield


class SmokeRun(NamedTuple):
    run_directory: Path
    stdout: str
    stderr: str


@pytest.fixture(scope="session")
def smoke_run(tmp_path_factory, worker_id):
    """One run of the smoke preset, shared by all tests and xdist workers. Copy its directory before modifying it."""
    worker_directory = tmp_path_factory.getbasetemp()
    shared_directory = worker_directory if worker_id == "master" else worker_directory.parent
    run_directory = shared_directory / "smoke"
    output_path = shared_directory / "smoke.json"
    with FileLock(shared_directory / "smoke.lock"):
        if not output_path.exists():
            process = run_cli("train", "racing", "--preset", "smoke", "--out", run_directory, "--workers", 2)
            assert process.returncode == 0, process.stderr
            output_path.write_text(json.dumps([process.stdout, process.stderr]))
    return SmokeRun(run_directory, *json.loads(output_path.read_text()))

"""Choosing between the CPU and a CUDA GPU, for training the networks and for running episodes."""

import importlib.util
from typing import NamedTuple

import torch

from mindseye.config.compute import ComputeOptions
from mindseye.config.settings import Settings
from mindseye.envs.registry import get_definition
from mindseye.errors import MindseyeError, import_optional

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


class Devices(NamedTuple):
    """The devices of a run."""

    training: torch.device = CPU
    rollout: torch.device = CPU
    """The device that simulates, renders and encodes episodes, and computes the actions."""
    reason: str = ""
    """Why a GPU that was considered is not used for everything."""


def find_cuda_error() -> str | None:
    """Return why PyTorch cannot compute on a CUDA GPU here, or None if a small convolution there is correct."""
    if not torch.cuda.is_available():
        return "PyTorch finds no CUDA GPU here"
    try:  # `is_available` is also True for a GPU that this build of PyTorch has no kernels for.
        ones = torch.ones(1, 8, 4, 4, device=CUDA)
        total = torch.conv2d(ones, ones).item()
    except RuntimeError as error:
        return f"PyTorch cannot compute on this GPU ({str(error).splitlines()[0]})"
    return None if total == ones.numel() else f"a test convolution on the GPU gave {total}; expected {ones.numel()}"


def _has_gpu_extra() -> bool:
    return importlib.util.find_spec("numba_cuda") is not None


def _find_gpu_simulation_error(compute: ComputeOptions, env: str) -> str | None:
    if compute.cluster:
        return "the cluster runs the episodes"
    if not get_definition(env).has_cuda_kernels:
        return f"{env} has no GPU simulator"
    if not _has_gpu_extra():
        return "episodes on the GPU need the gpu extra"
    return None


def choose_devices(compute: ComputeOptions, env: str, settings: Settings | None = None) -> Devices:
    """Choose the devices for training with `settings` in `env`, or for running episodes alone if that is None.

    Raises `MindseyeError` if `compute` requires a GPU that cannot be used.
    """
    if compute.device not in ("auto", "cpu", "cuda"):
        raise MindseyeError(f"device is {compute.device!r}; expected auto, cpu or cuda")
    if compute.device == "cpu":
        if compute.simulate_on_gpu:
            raise MindseyeError("simulate_on_gpu needs a CUDA GPU, but device is cpu")
        return Devices()
    is_required = compute.device == "cuda" or compute.simulate_on_gpu
    if not is_required and not (settings and settings.decoder == "thesis"):
        return Devices()
    if error := find_cuda_error():
        if is_required:
            raise MindseyeError(f"a CUDA GPU was requested, but {error}")
        return Devices(reason=error)
    simulation_error = _find_gpu_simulation_error(compute, env)
    if simulation_error and compute.simulate_on_gpu:
        import_optional("numba_cuda", "gpu")
        raise MindseyeError(f"simulate_on_gpu is set, but {simulation_error}")
    return Devices(
        CUDA if settings else CPU, CUDA if is_required and not simulation_error else CPU, simulation_error or ""
    )


def describe_devices(devices: Devices, worker_count: int, cluster: str | None) -> str:
    """Return the status line that names the hardware in use."""
    cores = f"{worker_count} CPU core{'s' * (worker_count > 1)}"
    rollout_name = torch.cuda.get_device_name() if devices.rollout == CUDA else cluster or cores
    training_name = torch.cuda.get_device_name() if devices.training == CUDA else cores
    if training_name == rollout_name:
        text = f"Running on {rollout_name}"
    else:
        text = f"Episodes on {rollout_name}, training on {training_name}"
    return f"{text} ({devices.reason})" if devices.reason else text

"""Checks of the CUDA kernels. test_gpu.py runs the two that need no GPU, each in a subprocess."""

import sys
import types
from contextlib import redirect_stdout
from unittest import mock

import gymnasium
import numpy as np
import torch

from mindseye.config.settings import EnvSettings
from mindseye.envs import gymnasium_vector_env
from mindseye.envs.env_config import EnvConfig
from mindseye.envs.registry import build_interface, create_batched_env, create_cuda_simulator

ACTION_BOUNDS = {"racing": ([-0.3, 0, 0], [0.3, 0.6, 0.1]), "maze": ([-60, -0.3], [60, 1])}
"""The lower and upper bounds of each environment's random actions."""
CPU = torch.device("cpu")
VECTOR_ENV_VARIANTS = [
    ("mindseye/CarRacing-v0", {"domain_randomize": True, "action_repeat": 30, "time_limit": 50}),
    ("mindseye/CarRacing-v0", {"frame_size": 8, "lap_complete_percent": 0.0068, "autoreset_mode": "SameStep"}),
    ("mindseye/Maze-v0", {"frame_size": 12, "grayscale": True, "action_repeat": 3, "time_limit": 5, "generated": True}),
]


def create_host_and_simulator(env_name, device):
    env_config = EnvConfig(env_name)
    interface = build_interface(env_config, EnvSettings())
    return create_batched_env(env_config, interface), create_cuda_simulator(env_config, interface, device)


def assert_frames_match(actual, expected):
    # A strip rounds differently from a whole frame, which can also move a maze's texel by one.
    errors = np.abs(actual.numpy(force=True).astype(int) - expected)
    assert (errors > 1).mean() < 0.001 and errors.mean() < 0.05, (errors.mean(), errors.max())


def compare_with_host(env_name, device, episode_count, step_count, repeat=2, frame_sizes=(32, 64)):
    host_env, simulator = create_host_and_simulator(env_name, device)
    host_env.max_steps = simulator.host.max_steps = step_count * repeat - 1
    rng = np.random.default_rng(0)
    seeds = np.arange(episode_count)[::-1] // 2
    host_env.reset(seeds)
    simulator.reset(seeds)
    active_mask = torch.arange(episode_count) != 1
    env_indices = np.flatnonzero(active_mask)
    for step in range(step_count):
        frame_size = frame_sizes[step % len(frame_sizes)]
        frames = simulator.render_frames(active_mask.to(device), frame_size)
        assert_frames_match(frames.cpu()[active_mask], host_env.render_frames(env_indices, frame_size))
        actions = rng.uniform(*ACTION_BOUNDS[env_name], (episode_count, len(ACTION_BOUNDS[env_name][0])))
        expected = host_env.step(env_indices, actions[env_indices], repeat)
        actual = simulator.step(torch.from_numpy(actions).to(device), active_mask.to(device), repeat)
        for actual_values, expected_values in zip(actual, expected, strict=True):
            np.testing.assert_allclose(actual_values.cpu()[active_mask], expected_values, atol=1e-9)
            assert not actual_values[1]
    assert expected.done.all()
    results = simulator.download_results()
    np.testing.assert_equal(results.get_outcomes(), host_env.get_outcomes())
    np.testing.assert_equal(*(each.compute_timeout_penalty(np.arange(episode_count)) for each in (results, host_env)))
    actual_views, expected_views = (
        each.sample_views(np.random.default_rng(0), episode_count, 2, frame_sizes[-1]) for each in (simulator, host_env)
    )
    assert_frames_match(actual_views[0], expected_views.frames)
    np.testing.assert_array_equal(actual_views[1], expected_views.poses)


def create_cuda_vector_env(env_id, env_count, device, **options):
    """`make_vec` with the CUDA backend on `device`, which need not be a GPU."""
    from mindseye.envs.gymnasium_cuda_backend import CudaBackend

    if device.type == "cuda":
        return gymnasium.make_vec(env_id, env_count, device=device, **options)
    with mock.patch.object(gymnasium_vector_env, "create_backend", lambda adapter, *_: CudaBackend(adapter, device)):
        return gymnasium.make_vec(env_id, env_count, **options)


def assert_steps_match(actual, expected, device):
    """Compare the results of `step`, `reset` or `load_state`."""
    *tensors, infos = actual
    *arrays, expected_infos = expected
    assert all(tensor.device.type == device.type for tensor in tensors)
    assert_frames_match(tensors[0], arrays[0])
    for tensor, array in zip(tensors[1:], arrays[1:], strict=True):
        np.testing.assert_allclose(tensor.numpy(force=True), array, atol=1e-9, strict=True)
    assert infos.keys() == expected_infos.keys()
    np.testing.assert_allclose(infos["pose"], expected_infos["pose"], atol=1e-6)
    for env_index in np.flatnonzero(infos.get("_final_obs", [])):
        assert_frames_match(infos["final_obs"][env_index], expected_infos["final_obs"][env_index])


def compare_vector_env_with_host(env_id, options, device, env_count):
    """Run both through an autoreset, with a snapshot of the device's state that both load."""
    actual_env = create_cuda_vector_env(env_id, env_count, device, **options)
    expected_env = gymnasium.make_vec(env_id, env_count, **options)
    assert_steps_match(actual_env.reset(seed=1), expected_env.reset(seed=1), device)
    expected_env.action_space.seed(0)
    done_count = 0
    for step in range(3):
        actions = expected_env.action_space.sample()
        expected = expected_env.step(actions)
        assert_steps_match(actual_env.step(torch.from_numpy(actions).to(device)), expected, device)
        done_count += np.count_nonzero(expected[2] | expected[3])
        if step == 0:
            actual_state = actual_env.get_state()
            expected_state = expected_env.get_state()
    assert done_count
    assert_steps_match(actual_env.load_state(actual_state), expected_env.load_state(expected_state), device)
    assert_steps_match(actual_env.step(actions), expected_env.step(actions), device)


def patch_kernel_launcher(launch):
    """Replace the launcher with `launch`, which gets NumPy arrays that share the tensors' memory."""
    from mindseye.envs import cuda

    def convert_to_numpy(value):
        if isinstance(value, cuda.DeviceArray):
            return value.download()
        return value.numpy(force=True) if isinstance(value, torch.Tensor) else value

    cuda.launch_kernel = lambda kernel, *arguments: launch(kernel, *map(convert_to_numpy, arguments))


def compile_to_ptx():
    """Compile each kernel for an H100, with the argument types that the simulators launch it with."""
    import numba.cuda.dispatcher
    from numba import cuda

    def compile_kernel(kernel, block_count, block_size, *arguments):
        signature = tuple(map(numba.typeof, arguments))
        assert ".entry" in cuda.compile_ptx(kernel.py_func, signature, cc=(9, 0), device=False)[0]
        print(kernel.py_func.__name__)

    numba.cuda.dispatcher.get_current_device = lambda: types.SimpleNamespace(compute_capability=(9, 0))
    patch_kernel_launcher(compile_kernel)
    for env_name, (low, _) in ACTION_BOUNDS.items():
        simulator = create_host_and_simulator(env_name, CPU)[1]
        active_mask = torch.ones(1, dtype=torch.bool)
        simulator.reset(np.arange(1))
        simulator.step(torch.tensor([low], dtype=torch.float64), active_mask, 2)
        simulator.render_frames(active_mask, 64)
    with redirect_stdout(None):  # This adds the dashboard and grayscale kernels.
        create_cuda_vector_env("mindseye/CarRacing-v0", 2, CPU, grayscale=True).reset(seed=0)


def run_in_simulator():
    """In Numba's simulator the kernels are Python, and the functions that they share run compiled for the CPU."""
    from mock_device import MOCK_DEVICE, MockDeviceMode

    from mindseye.envs.maze import cuda as maze_cuda
    from mindseye.envs.racing import cuda as racing_cuda

    def unwrap_simulated_array(value):
        while not isinstance(value, np.ndarray | np.generic | int | float):
            value = vars(value).get("_item", vars(value).get("_ary"))
        return value

    def unwrap_arguments(function):
        return lambda *arguments: function(*map(unwrap_simulated_array, arguments))

    shared_names = {
        racing_cuda: ("step_car", "set_view", "compute_dashboard_score", "render_dashboard"),
        maze_cuda: ("set_controls", "move_player", "compute_reward"),
    }
    for module, names in shared_names.items():
        for name in (*names, "render_strip"):
            setattr(module, name, unwrap_arguments(getattr(module, name)))
    patch_kernel_launcher(
        lambda kernel, block_count, block_size, *arguments: kernel[block_count, block_size](*arguments)
    )
    for env_name in ACTION_BOUNDS:
        compare_with_host(env_name, CPU, episode_count=3, step_count=4, repeat=20, frame_sizes=(16, 32))
        print(env_name)
    with MockDeviceMode():
        for env_id, options in VECTOR_ENV_VARIANTS:
            compare_vector_env_with_host(env_id, options, MOCK_DEVICE, env_count=2)


if __name__ == "__main__":
    globals()[sys.argv[1]]()

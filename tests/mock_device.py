"""A second device that computes on the CPU, with CUDA's rules for mixing devices and for capturing a graph."""

from concurrent.futures import Executor, Future

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from mindseye.envs.registry import create_batched_env

MOCK_DEVICE = torch.device("meta")
aten = torch.ops.aten
_SYNCHRONIZING = {aten._local_scalar_dense.default, aten.nonzero.default, aten.masked_select.default}


class MockTensor(torch.Tensor):
    @staticmethod
    def __new__(cls, real_tensor):
        options = {
            "strides": real_tensor.stride(),
            "storage_offset": real_tensor.storage_offset(),
            "dtype": real_tensor.dtype,
        }
        tensor = torch.Tensor._make_wrapper_subclass(cls, real_tensor.shape, device=MOCK_DEVICE, **options)
        tensor.real_tensor = real_tensor
        return tensor

    def __tensor_flatten__(self):
        return ["real_tensor"], None

    @staticmethod
    def __tensor_unflatten__(inner_tensors, *_):
        return MockTensor(inner_tensors["real_tensor"])

    def numpy(self, *, force=False):
        assert force and MockGraph.operations is None, "numpy() on another device"
        return self.real_tensor.detach().numpy()

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        return MockDeviceMode().__torch_dispatch__(function, types, arguments, options)


class MockDeviceMode(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
        on_device = any(isinstance(tensor, MockTensor) for tensor in tensors)
        reads_host = any(not isinstance(tensor, MockTensor) and tensor.ndim for tensor in tensors)
        assert not (on_device and reads_host) or function is aten.copy_.default, f"{function} mixes devices"
        if options.get("device"):
            on_device = options["device"] == MOCK_DEVICE
            options["device"] = torch.device("cpu")
        if MockGraph.operations is not None:
            assert not reads_host and function not in _SYNCHRONIZING, f"a graph cannot capture {function}"
        real_arguments, real_options = tree_map_only(MockTensor, lambda each: each.real_tensor, (arguments, options))
        result = run_operation(lambda: function(*real_arguments, **real_options))
        if function._schema.name.endswith("_") and function._schema.is_mutable and result is not None:
            return arguments[0]
        if "out" in options:
            return options["out"]
        return tree_map_only(torch.Tensor, MockTensor, result) if on_device else result


def run_operation(operation):
    with _disable_current_modes():
        result = operation()
    if MockGraph.operations is not None:
        MockGraph.operations.append((operation, result))
    return result


class MockGraph:
    """`CudaGraphFunction`: a replay runs no Python of the function, and writes into the tensors of the capture."""

    operations = None
    """The list that a capture in progress appends to."""

    def __init__(self, function):
        self._function = function
        self._call_count = 0

    def __call__(self):
        self._call_count += 1
        if self._call_count <= 2:
            self._operations = MockGraph.operations = [] if self._call_count == 2 else None
            try:
                return self._function()
            finally:
                MockGraph.operations = None
        with _disable_current_modes():
            for operation, captured in self._operations:
                for target, source in zip(tree_leaves(captured), tree_leaves(operation()), strict=True):
                    if isinstance(target, torch.Tensor) and target.data_ptr() != source.data_ptr():
                        target.copy_(source.view_as(target))  # An in-place squeeze may have followed.


class MockSimulator:
    """`CudaSimulator`, computed by the host environment."""

    def __init__(self, env_config, interface, device):
        self.host = create_batched_env(env_config, interface)
        self.reset = self.host.reset
        self.sample_views = self.host.sample_views

    def step(self, actions, active_mask, repeat):
        def step_host():
            mask = active_mask.real_tensor.numpy()
            rewards = np.zeros(len(mask))
            ended = np.zeros(len(mask), bool)
            rewards[mask], ended[mask] = self.host.step(np.flatnonzero(mask), actions.real_tensor.numpy()[mask], repeat)
            return torch.from_numpy(rewards), torch.from_numpy(ended)

        return tuple(map(MockTensor, run_operation(step_host)))

    def render_frames(self, active_mask, size):
        def render_host():
            frames = self.host.render_frames(np.arange(len(active_mask)), size)
            frames[~active_mask.real_tensor.numpy()] = 255
            return torch.from_numpy(frames)

        return MockTensor(run_operation(render_host))

    def download_results(self):
        return self.host


class InlineExecutor(Executor):
    """A dispatch mode is thread-local, so tasks must run in the calling thread."""

    def __init__(self, *_):
        pass

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future

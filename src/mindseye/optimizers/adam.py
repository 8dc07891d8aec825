"""The gradient optimizer of the vision model and the memory."""

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from mindseye.errors import MindseyeError
from mindseye.optimizers.muon import MOMENTUM, apply_muon_update, is_muon_parameter
from mindseye.storage.agent_file import get_weight_arrays, load_weight_arrays
from mindseye.storage.files import Tree

_WARMUP_FRACTION = 0.02  # Of `total_steps`.
_ADAM_OPTIONS = {"beta1": 0.9, "eps": 1e-8, "weight_decay": 0, "amsgrad": False, "maximize": False}


class MomentSettings(NamedTuple):
    """The decay rates of the optimizer's moments, and Adam's learning rate as a fraction of Muon's."""

    muon_momentum: float = MOMENTUM
    adam_beta2: float = 0.999
    adam_rate_fraction: float = 1.0


_DEFAULT_MOMENT_SETTINGS = MomentSettings()


class AdamOptimizer:
    """Adam with gradient clipping, a linear warmup and a linear decay of the learning rate to 0 at `total_steps`.

    `setting_name` is the learning rate's setting, for error messages. With a `muon_executor`, weight matrices
    use Muon instead, each as a task on that executor's threads.

    This calls PyTorch's functional `adam`, because `torch.optim.Adam` initializes CUDA on any machine with a GPU, even
    for parameters on the CPU.
    """

    def __init__(
        self,
        setting_name: str,
        module: nn.Module,
        learning_rate: float,
        total_steps: int,
        max_gradient_norm: float,
        muon_executor: Executor | None = None,
        moment_settings: MomentSettings = _DEFAULT_MOMENT_SETTINGS,
    ) -> None:
        self._moment_settings = moment_settings
        self._setting_name = setting_name
        self._module = module
        self._learning_rate = learning_rate
        self._total_steps = total_steps
        self._max_gradient_norm = max_gradient_norm
        self._muon_executor = muon_executor
        self._parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._parameter_states = [
            {
                "step": parameter.new_zeros(()),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
            for parameter in self._parameters
        ]
        self._uses_muon = [bool(muon_executor) and is_muon_parameter(parameter) for parameter in self._parameters]

    def compute_gradients(self, loss: Tensor) -> Sequence[Tensor]:
        """Return a gradient for each parameter. This is thread-safe, because it does not write `.grad`."""
        return torch.autograd.grad(loss, self._parameters, materialize_grads=True)

    @torch.no_grad()
    def apply_gradients(self, step: int, shard_gradients: Sequence[Sequence[Tensor]]) -> None:
        """Apply the sum of `shard_gradients`, which are results of `compute_gradients`.

        Raises `MindseyeError`, before any update, if the sum is not finite.
        """
        for parameter, first_gradient, *other_gradients in zip(self._parameters, *shard_gradients, strict=True):
            # Fused Adam pairs elements by their memory offset, so the gradient needs the parameter's strides.
            parameter.grad = torch.empty_like(parameter).copy_(first_gradient)
            for gradient in other_gradients:
                parameter.grad += gradient
        if not nn.utils.clip_grad_norm_(self._parameters, self._max_gradient_norm).isfinite():
            raise MindseyeError(
                f"the gradient is not finite at step {step}; the last checkpoint is kept, "
                f"but try a learning rate below {self._setting_name}={self._learning_rate}"
            )
        fraction = (step + 0.5) / self._total_steps
        learning_rate = self._learning_rate * min(fraction / _WARMUP_FRACTION, 1 - fraction)
        muon_momentum, beta2, adam_rate_fraction = self._moment_settings
        options: dict[str, Any] = _ADAM_OPTIONS | {"beta2": beta2, "lr": adam_rate_fraction * learning_rate}
        muon_futures = []
        adam_arguments = []
        for parameter, state, uses_muon in zip(self._parameters, self._parameter_states, self._uses_muon, strict=True):
            if self._muon_executor and uses_muon:
                arguments = parameter, state["exp_avg"], learning_rate, muon_momentum
                muon_futures.append(self._muon_executor.submit(apply_muon_update, *arguments))
            else:
                adam_arguments.append((parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"], state["step"]))
        if adam_arguments:
            parameters, gradients, exp_avgs, exp_avg_sqs, steps = map(list, zip(*adam_arguments, strict=True))
            adam(parameters, gradients, exp_avgs, exp_avg_sqs, [], steps, fused=True, **options)
        for future in muon_futures:
            future.result()

    def get_state(self) -> Tree:
        """Return the module's weights and the optimizer's moments."""
        parameter_states = [
            {name: tensor.numpy(force=True) for name, tensor in state.items()} for state in self._parameter_states
        ]
        return {"weights": get_weight_arrays(self._module), "adam": parameter_states}

    def load_state(self, state: Tree) -> None:
        load_weight_arrays(self._module, state["weights"])
        for parameter_state, stored_arrays in zip(self._parameter_states, state["adam"], strict=True):
            for name, array in stored_arrays.items():
                parameter_state[name].copy_(torch.tensor(array))

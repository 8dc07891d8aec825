"""The base class of the built-in Gymnasium environments."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from mindseye.conversion import format_value
from mindseye.envs.gymnasium_adapter import (
    GymnasiumAdapter,
    Info,
    check_render_mode,
    convert_actions,
    convert_reset_options,
    get_env_info,
)
from mindseye.envs.gymnasium_state import State, copy_state, load_state_into
from mindseye.errors import MindseyeError

_ONLY_ENV_INDEX = np.zeros(1, np.int64)


class SimulatorEnv(gymnasium.Env):
    """A `gymnasium.Env` over a simulator with batch size 1. A subclass sets `adapter_class`, which takes `options`."""

    adapter_class: Callable[..., GymnasiumAdapter]

    def __init__(self, render_mode: str | None = None, device: Any = None, **options: Any) -> None:
        if device is not None and str(device) != "cpu":
            raise MindseyeError(
                f"device is {format_value(device)}; expected None or 'cpu' for one environment (make_vec takes 'cuda')"
            )
        check_render_mode(render_mode, self.metadata)
        self.render_mode = render_mode
        self._adapter = self.adapter_class(1, **options)
        self.metadata = self._adapter.scale_render_fps(self.metadata)
        self.observation_space = self._adapter.observation_space
        self.action_space = self._adapter.action_space
        self._has_reset = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Unpickling looks these up before `_adapter` exists.
            raise AttributeError(name)
        return self._adapter.get_attribute(0, name)

    def _render_observation(self) -> np.ndarray:
        observations = np.empty((1, *self._adapter.observation_shape), np.uint8)
        self._adapter.render_observations_into(_ONLY_ENV_INDEX, observations)
        return observations[0]

    def _get_info(self) -> Info:
        return get_env_info(self._adapter.get_info_fields(), 0)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[np.ndarray, Info]:
        options = convert_reset_options(options, self._adapter.reset_option_names)
        super().reset(seed=seed)
        self._adapter.reset(_ONLY_ENV_INDEX, [self.np_random], options)
        self._has_reset = True
        return self._render_observation(), self._get_info()

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, Info]:
        if not self._has_reset:
            raise gymnasium.error.ResetNeeded("step was called before reset")
        adapter = self._adapter
        actions = adapter.to_simulator_actions(convert_actions("action", action, self.action_space)[None])
        rewards, done = adapter.batched_env.step(_ONLY_ENV_INDEX, actions, adapter.action_repeat)
        terminated = truncated = False
        if done.item():
            terminated, truncated = (flags.item() for flags in adapter.split_done(_ONLY_ENV_INDEX, done))
        return self._render_observation(), rewards.item(), terminated, truncated, self._get_info()

    def render(self) -> Any:
        return self._adapter.render(0, self.render_mode) if self.render_mode and self._has_reset else None

    def get_state(self) -> State:
        """Return a snapshot of the episode and the random number generator, for `load_state`. It omits wrappers."""
        if not self._has_reset:
            raise gymnasium.error.ResetNeeded("get_state was called before reset")
        return copy_state(self._adapter.get_state_arrays(), [self.np_random], [self.np_random_seed])

    def load_state(self, state: State) -> tuple[np.ndarray, Info]:
        """Restore a snapshot from `get_state`, and return its observation and info, as `reset` does.

        Raises `MindseyeError` if `state` is from another environment.
        """
        (self._np_random,), (self._np_random_seed,) = load_state_into(state, self._adapter.get_state_arrays(), 1)
        self._has_reset = True
        return self._render_observation(), self._get_info()

"""The base class of the built-in, natively batched Gymnasium environments."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from mindseye.conversion import convert_array, convert_integer
from mindseye.envs.gymnasium_adapter import (
    GymnasiumAdapter,
    Info,
    check_render_mode,
    convert_actions,
    convert_reset_options,
    get_env_info,
)
from mindseye.envs.gymnasium_backend import create_backend
from mindseye.envs.gymnasium_state import State, copy_state, load_state_into
from mindseye.errors import MindseyeError

_MAX_ENV_COUNT = 65_536
_MAX_ENV_COUNT_WITH_COPIED_BOUNDS = 1024
_MAX_THREAD_COUNT = 1024
_MAX_SEED = 2**128


def _batch_image_space(space: gymnasium.spaces.Box, env_count: int) -> gymnasium.Space:
    """Like `batch_space`, which allocates four batch-sized arrays, but with read-only views for a large batch."""
    if env_count <= _MAX_ENV_COUNT_WITH_COPIED_BOUNDS:
        return batch_space(space, env_count)
    batched_space: Any = batch_space(space, 1)
    batched_space._shape = env_count, *space.shape
    for name in ("low", "high", "bounded_below", "bounded_above"):
        setattr(batched_space, name, np.broadcast_to(getattr(space, name), batched_space.shape))
    return batched_space


class SimulatorVectorEnv(gymnasium.vector.VectorEnv):
    """A natively batched equivalent of `SyncVectorEnv` over `SimulatorEnv`.

    A subclass sets `adapter_class`, which takes `options`. `num_threads` is the number of rendering threads.
    With a `device`, observations, rewards and flags are tensors on it; infos are always NumPy arrays.
    """

    adapter_class: Callable[..., GymnasiumAdapter]

    def __init__(
        self,
        num_envs: int = 1,
        max_episode_steps: int | None = None,
        render_mode: str | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        num_threads: int = 1,
        device: Any = None,
        **options: Any,
    ) -> None:
        num_envs = convert_integer("num_envs", num_envs, 1, _MAX_ENV_COUNT)
        check_render_mode(render_mode, self.metadata)
        self.num_envs = num_envs
        self.render_mode = render_mode
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self._adapter = self.adapter_class(num_envs, **options)
        thread_count = convert_integer("num_threads", num_threads, 1, _MAX_THREAD_COUNT)
        self._backend = create_backend(self._adapter, device, thread_count)
        self.metadata = self._adapter.scale_render_fps(self.metadata) | {"autoreset_mode": self.autoreset_mode}
        self.single_observation_space = self._adapter.observation_space
        self.single_action_space = self._adapter.action_space
        self.observation_space = _batch_image_space(self._adapter.observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._step_limit = max_episode_steps if max_episode_steps and max_episode_steps > 0 else np.inf
        self._env_indices = np.arange(num_envs)
        self._step_counts = np.zeros(num_envs, np.int64)
        self._done_mask, self._has_reset = np.zeros((2, num_envs), bool)
        self._rngs, self._seeds = map(list, zip(*(seeding.np_random() for _ in self._env_indices), strict=True))
        self._custom_attributes: dict[str, list[Any]] = {}

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        return tuple(self._rngs)

    @property
    def np_random_seed(self) -> Any:
        return tuple(self._seeds)

    def get_env_attribute(self, env_index: int, name: str, *arguments: Any, **options: Any) -> Any:
        """Return one environment's attribute, or the result of calling it if it is a method."""
        value: Any
        if name in self._custom_attributes:
            value = self._custom_attributes[name][env_index]
        elif name in ("np_random", "np_random_seed"):
            value = (self._rngs if name == "np_random" else self._seeds)[env_index]
        elif name in ("observation_space", "action_space"):
            value = getattr(self._adapter, name)
        elif name in ("render_mode", "metadata", "spec"):
            value = getattr(self, name)
        elif name == "render":
            self._backend.download_state()
            mode = self.render_mode
            value = self._adapter.render(env_index, mode) if mode and self._has_reset[env_index] else None
        else:
            self._backend.download_state()
            value = self._adapter.get_attribute(env_index, name)
        return value(*arguments, **options) if callable(value) else value

    def call(self, name: str, *arguments: Any, **options: Any) -> tuple[Any, ...]:
        return tuple(self.get_env_attribute(index, name, *arguments, **options) for index in range(self.num_envs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set `np_random` or a custom attribute. Raises `MindseyeError` for a simulator attribute: it is read-only."""
        values = list(values) if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise MindseyeError(f"values has length {len(values)}; expected a single value or length {self.num_envs}")
        if name == "np_random":
            self._rngs = values
            self._seeds = [-1] * self.num_envs
            return
        with suppress(AttributeError):
            if name not in self._custom_attributes:
                self.get_env_attribute(0, name)
                raise MindseyeError(f"{name} is read-only in a batched environment")
        self._custom_attributes[name] = values

    def _get_state_arrays(self) -> dict[str, np.ndarray]:
        return self._adapter.get_state_arrays() | {"step_counts": self._step_counts, "done_mask": self._done_mask}

    def get_state(self) -> State:
        """Return a snapshot of every episode, with its step count and random number generator, for `load_state`."""
        if not self._has_reset[0]:
            raise gymnasium.error.ResetNeeded("get_state was called before reset")
        self._backend.download_state()
        return copy_state(self._get_state_arrays(), self._rngs, self._seeds)

    def load_state(self, state: State) -> tuple[Any, Info]:
        """Restore a snapshot from `get_state`, and return its observations and infos, as `reset` does.

        Raises `MindseyeError` if `state` is from another environment or batch size.
        """
        self._rngs, self._seeds = load_state_into(state, self._get_state_arrays(), self.num_envs)
        self._backend.upload_state(self._env_indices)
        self._has_reset[:] = True
        return self._backend.render_observations(self._env_indices), self._collect_infos()

    def _reset_envs(self, env_indices: np.ndarray, options: Info) -> None:
        if len(env_indices):
            self._adapter.reset(env_indices, [self._rngs[env_index] for env_index in env_indices], options)
            self._backend.upload_state(env_indices)
            self._step_counts[env_indices] = 0
            self._done_mask[env_indices] = False
            self._has_reset[env_indices] = True

    def _collect_infos(self, env_mask: np.ndarray | None = None) -> Info:
        infos = {}
        for name, (values, present) in self._adapter.get_info_fields().items():
            if env_mask is not None:
                present = env_mask if present is None else present & env_mask
            if present is None:
                infos[name] = values
                infos[f"_{name}"] = ~np.zeros(self.num_envs, bool)
            elif np.count_nonzero(present):
                values[~present] = 0
                infos[name] = values
                infos[f"_{name}"] = present.copy()
        return infos

    def _collect_final_infos(self, done_indices: np.ndarray) -> Info:
        final_infos: Info = {}
        info_fields = self._adapter.get_info_fields()
        for env_index, frame in zip(done_indices, self._backend.render_observations(done_indices), strict=True):
            final_info = {"final_obs": frame, "final_info": get_env_info(info_fields, env_index)}
            final_infos = self._add_info(final_infos, final_info, env_index)
        return final_infos

    def reset(self, *, seed: int | Sequence[int | None] | None = None, options: Info | None = None) -> tuple[Any, Info]:
        options = convert_reset_options(options, (*self._adapter.reset_option_names, "reset_mask"))
        mask = convert_array("reset_mask", options.pop("reset_mask", np.ones(self.num_envs, bool)))
        if seed is not None and not np.ndim(seed):  # type: ignore[arg-type]
            first_seed = convert_integer("seed", seed, 0, _MAX_SEED)
            seed = range(first_seed, first_seed + self.num_envs)
        assert not isinstance(seed, int)
        if mask.shape != (self.num_envs,) or mask.dtype != bool:
            raise MindseyeError(
                f"reset_mask has dtype {mask.dtype} and shape {mask.shape}; expected bool and {(self.num_envs,)}"
            )
        if seed is not None and len(seed) != self.num_envs:
            raise MindseyeError(f"seed has length {len(seed)}; expected an integer or length {self.num_envs}")
        if not (self._has_reset | mask).all():
            raise gymnasium.error.ResetNeeded("reset_mask contains False; expected all True at the first reset")
        for env_index in self._env_indices[mask]:
            if seed is not None and (env_seed := seed[env_index]) is not None:
                env_seed = convert_integer("seed", env_seed, 0, _MAX_SEED)
                self._rngs[env_index], self._seeds[env_index] = seeding.np_random(env_seed)
        self._reset_envs(self._env_indices[mask], options)
        return self._backend.render_observations(self._env_indices), self._collect_infos(mask)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        autoreset_indices = self._env_indices[self._done_mask]
        if not self._has_reset[0]:
            raise gymnasium.error.ResetNeeded("step was called before reset")
        if len(autoreset_indices) and self.autoreset_mode == AutoresetMode.DISABLED:
            raise gymnasium.error.ResetNeeded(
                f"environments {autoreset_indices.tolist()} are done and autoreset is disabled; "
                "expected a reset before step"
            )
        actions = convert_actions("actions", actions, self.action_space)
        active_mask = ~self._done_mask if len(autoreset_indices) else slice(None)
        active_indices = self._env_indices[active_mask]
        rewards = np.zeros(self.num_envs)
        terminated = np.zeros(self.num_envs, bool)
        truncated = np.zeros(self.num_envs, bool)
        simulator_actions = self._adapter.to_simulator_actions(actions[active_mask])
        rewards[active_mask], done = self._backend.step(active_indices, simulator_actions)
        if np.count_nonzero(done):
            terminated[active_mask], truncated[active_mask] = self._adapter.split_done(active_indices, done)
        self._step_counts += 1
        self._reset_envs(autoreset_indices, {})
        truncated |= self._step_counts >= self._step_limit
        self._done_mask = terminated | truncated
        final_infos: Info = {}
        if self.autoreset_mode == AutoresetMode.SAME_STEP and len(done_indices := self._env_indices[self._done_mask]):
            final_infos = self._collect_final_infos(done_indices)
            self._reset_envs(done_indices, {})
        observations = self._backend.render_observations(self._env_indices)
        convert = self._backend.convert_output
        infos = final_infos | self._collect_infos()
        return observations, convert(rewards), convert(terminated), convert(truncated), infos

    def render(self) -> Any:
        return self.call("render")

    def close_extras(self, **_: Any) -> None:
        self._backend.close()

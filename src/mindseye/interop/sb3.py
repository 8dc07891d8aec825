"""The batched environments as a Stable-Baselines3 `VecEnv`."""

import time
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import DictInfoToList

from mindseye.conversion import convert_integer, format_value
from mindseye.errors import MindseyeError, import_optional

VecEnv = import_optional("stable_baselines3.common.vec_env", "sb3").VecEnv
_Monitor = import_optional("stable_baselines3.common.monitor", "sb3").Monitor


class BatchedVecEnv(VecEnv):  # type: ignore[misc, valid-type]
    """A natively batched mindseye environment that behaves as a `DummyVecEnv` of `Monitor` wrappers.

    An environment resets automatically in the step that ends its episode. That step's info has `terminal_observation`,
    and `episode` with the return `r`, the length `l` and the elapsed seconds `t`. Requires the `sb3` extra.

    Args:
        env_id: The Gymnasium id, such as "mindseye/CarRacing-v0" or "mindseye/Maze-v0".
        num_envs: The number of parallel environments.
        **options: Keyword arguments for `gymnasium.make_vec`, such as `num_threads` or `action_repeat`, but not
            `device`. With `grayscale`, an observation has shape (height, width, 1), which `CnnPolicy` requires.

    Raises:
        MindseyeError: If `num_envs` or the value of an option is invalid.
    """

    def __init__(self, env_id: str, num_envs: int, **options: Any) -> None:
        num_envs = convert_integer("num_envs", num_envs, 1, 2**31)
        if (device := options.get("device")) is not None:
            raise MindseyeError(f"device is {format_value(device)}; expected None, as a VecEnv returns NumPy arrays")
        self._vector_env: Any = DictInfoToList(
            gymnasium.make_vec(env_id, num_envs, autoreset_mode=AutoresetMode.SAME_STEP, **options)
        )
        observation_space: Any = self._vector_env.single_observation_space
        if len(observation_space.shape) == 2:
            observation_space = gymnasium.spaces.Box(0, 255, (*observation_space.shape, 1), np.uint8)
        super().__init__(num_envs, observation_space, self._vector_env.single_action_space)
        self._start_time = time.time()
        self._episode_returns = np.zeros(num_envs)
        self._episode_lengths = np.zeros(num_envs, int)

    def reset(self) -> np.ndarray:
        """Reset all environments, with any seeds and options from `seed` and `set_options`.

        Returns:
            The observations, uint8 of shape (num_envs, height, width, channels).

        Raises:
            MindseyeError: If the reset options differ between environments.
        """
        for env_index, options in enumerate(self._options):
            if options != self._options[0]:
                raise MindseyeError(
                    f"environment {env_index} has reset options {format_value(options)}; "
                    f"expected the same reset options as environment 0, {format_value(self._options[0])}"
                )
        observations, self.reset_infos = self._vector_env.reset(seed=self._seeds, options=self._options[0])
        self._episode_returns[:] = 0
        self._episode_lengths[:] = 0
        self._reset_seeds()
        self._reset_options()
        return self._add_channel_axis(observations)

    def _add_channel_axis(self, observations: np.ndarray) -> np.ndarray:
        return observations.reshape(self.num_envs, *self.observation_space.shape)

    def step_async(self, actions: np.ndarray) -> None:
        """Store the actions for `step_wait`, which runs the step.

        Args:
            actions: One action for each environment, of shape (num_envs, *action_space.shape).
        """
        self._actions = actions

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        """Step all environments with the actions from `step_async`.

        Returns:
            The observations (num_envs, height, width, channels), the float32 rewards (num_envs,), the boolean done
            flags (num_envs,) and a list of infos. `TimeLimit.truncated` in an info is True if the episode was
            truncated without terminating.

        Raises:
            MindseyeError: If the actions have the wrong shape or are not finite.
        """
        observations, rewards, terminated, truncated, infos = self._vector_env.step(self._actions)
        self._episode_returns += rewards
        self._episode_lengths += 1
        for env_index, info in enumerate(infos):
            if "final_obs" in info:
                final_info = info.pop("final_info", {})
                final_info["terminal_observation"] = info.pop("final_obs").reshape(self.observation_space.shape)
                final_info["episode"] = {
                    "r": round(self._episode_returns[env_index].item(), 6),
                    "l": self._episode_lengths[env_index].item(),
                    "t": round(time.time() - self._start_time, 6),
                }
                self._episode_returns[env_index] = 0
                self._episode_lengths[env_index] = 0
                infos[env_index] = final_info
                self.reset_infos[env_index] = info
            infos[env_index]["TimeLimit.truncated"] = bool(truncated[env_index] and not terminated[env_index])
        return self._add_channel_axis(observations), rewards.astype(np.float32), terminated | truncated, infos

    def close(self) -> None:
        self._vector_env.close()

    def get_images(self) -> Sequence[Any]:
        """Return each environment's rendered image. Requires a `render_mode`."""
        return list(self._vector_env.render())

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        """Return the attribute of each environment in `indices` (an int, an iterable, or None for all)."""
        return self.env_method(attr_name, indices=indices)

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        """Set the attribute on each environment in `indices`. The simulator's attributes are read-only."""
        values = self.get_attr(attr_name) if self.has_attr(attr_name) else [None] * self.num_envs
        for index in self._get_indices(indices):
            values[index] = value
        self._vector_env.unwrapped.set_attr(attr_name, values)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        """Call the method on each environment in `indices` and return the results. Only `render` is supported."""
        get_env_attribute = self._vector_env.unwrapped.get_env_attribute
        return [get_env_attribute(index, method_name, *args, **kwargs) for index in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        """Return True only for `Monitor`, so that `evaluate_policy` reads the unnormalized returns in `episode`."""
        return [wrapper_class is _Monitor for _ in self._get_indices(indices)]

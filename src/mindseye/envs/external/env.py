"""`BatchedEnv` over external Gymnasium environments, which it steps sequentially."""

import json
import math
import weakref
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import gymnasium
import numpy as np

from mindseye.envs.agent_interface import AgentInterface, resize_by_area
from mindseye.envs.batched_env import StepResult, validate_actions
from mindseye.envs.env_config import FACTORY_ENV_NAME, EnvConfig, FactoryEnvConfig, RegisteredEnvConfig
from mindseye.envs.external.reaper import Reaper
from mindseye.envs.external.spaces import check_no_unsupported_image, has_image, infer_interface
from mindseye.envs.registry import find_matching_definition
from mindseye.errors import MindseyeError, import_optional

DEFAULT_STEP_LIMIT = 10_000
"""The step limit of an environment that declares none."""
_PREVIEW_SIZE = 384
# Other environments are recreated for each episode. State that persists after a reset, as in Box2D's solver and
# MuJoCo's camera, would make an episode depend on which worker ran it.
_REUSABLE_MODULES = "mindseye.", "vizdoom.", "ale_py.", "gymnasium.envs.classic_control.", "gymnasium.envs.toy_text."


def create_gymnasium_env(env_config: EnvConfig, rendered: bool) -> gymnasium.Env:
    """Create one environment. `rendered` passes `render_mode="rgb_array"`, except to a callable factory.

    Raises `MindseyeError` for an unknown id, a missing dependency or invalid arguments.
    """
    env_factory = env_config.env_factory if isinstance(env_config, FactoryEnvConfig) else env_config.env
    arguments = json.loads(env_config.arguments)
    if env_factory == FACTORY_ENV_NAME:
        raise MindseyeError("this agent's environment came from a factory; expected that factory as env")
    if env_config.env.startswith("Vizdoom"):
        import_optional("vizdoom.gymnasium_wrapper", "vizdoom")
    if callable(env_factory):
        return env_factory(**arguments)
    make: Callable[..., gymnasium.Env] = partial(gymnasium.make, env_factory)
    if isinstance(env_config, RegisteredEnvConfig) and env_config.registered_factory:
        make = env_config.registered_factory
    try:
        return make(**arguments | ({"render_mode": "rgb_array"} if rendered else {}))
    except gymnasium.error.DependencyNotInstalled as error:
        raise _create_dependency_error(env_config, error) from None
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        hint = "" if ":" in env_factory else " If a module registers it, pass MODULE:ID."
        raise MindseyeError(f"unknown environment {env_factory!r}: {error}{hint}") from None
    except TypeError as error:
        raise MindseyeError(f"cannot create {env_config.env}: {error}") from None


def _create_dependency_error(env_config: EnvConfig, error: Exception) -> MindseyeError:
    return MindseyeError(f"{env_config.env} has a missing dependency: {error}")


def _read_interface(env_config: EnvConfig, env: gymnasium.Env, observation_key: str) -> AgentInterface:
    try:
        return infer_interface(env_config.env, env, observation_key)
    except gymnasium.error.DependencyNotInstalled as error:  # It may import pygame lazily, in `render`.
        raise _create_dependency_error(env_config, error) from None


def build_external_interface(
    env_config: EnvConfig, observation_key: str, render_fallback: bool = False
) -> AgentInterface:
    """Infer an interface from a temporary environment. Raises `MindseyeError` if its spaces are unsupported.

    The pixels come from `render()` if the observation has no image. If it has an image in an unsupported format, that
    requires `render_fallback`.
    """
    with closing(create_gymnasium_env(env_config, rendered=False)) as env:
        observes_image = has_image(env.observation_space)
        if not (observes_image or render_fallback):
            check_no_unsupported_image(env_config.env, env.observation_space)
        if observes_image or "rgb_array" not in env.metadata.get("render_modes", ()):
            return _read_interface(env_config, env, observation_key)
    with closing(create_gymnasium_env(env_config, rendered=True)) as env:
        return _read_interface(env_config, env, observation_key)


def _find_step_limit(env: gymnasium.Env) -> int | None:
    """Return the lowest limit of the specification and any `TimeLimit`, or else the environment's own attribute."""
    limits = [env.spec.max_episode_steps if env.spec else None]
    while isinstance(env, gymnasium.Wrapper):
        limits.append(getattr(env, "_max_episode_steps", None))
        env = env.env
    declared_limits = [int(limit) for limit in limits if limit and limit > 0]
    # An attribute's meaning is uncertain, so it can only increase the limit: the environment ends its own episodes.
    attribute_values = [getattr(env, name, None) for name in ("max_steps", "max_episode_steps", "_max_episode_steps")]
    inferred_limits = [
        max(int(limit), DEFAULT_STEP_LIMIT)
        for limit in attribute_values
        if isinstance(limit, Integral) and int(limit) > 0
    ]
    return min(declared_limits) if declared_limits else max(inferred_limits, default=None)


def _close_envs(envs: list[gymnasium.Env], reaper: Reaper) -> None:
    while envs:
        envs.pop().close()
    reaper.close()


class BatchedExternalEnv:
    """A `BatchedEnv` with one Gymnasium environment for each episode.

    The constructor raises `MindseyeError` if the environment does not match `interface`.
    """

    batch_size = 4

    def __init__(self, env_config: EnvConfig, interface: AgentInterface) -> None:
        self._definition = find_matching_definition(env_config.env)
        if agent_arguments := self._definition.get_gymnasium_arguments(interface):
            env_config = replace(env_config, arguments=json.dumps(agent_arguments | json.loads(env_config.arguments)))
        self._env_config = env_config
        self._interface = interface
        self._reaper = Reaper()
        self._started_count = 0
        self._envs: list[gymnasium.Env] = []
        weakref.finalize(self, _close_envs, self._envs, self._reaper)
        with self._reaper.track_children():
            env = create_gymnasium_env(env_config, interface.rendered)
            self._envs.append(env)
            if not (interface.rendered or has_image(env.observation_space)):
                raise MindseyeError(
                    f"{env_config.env} observes no image, but the agent needs {interface.describe_pixels()}"
                )
            interface.check_compatible(env_config.env, _read_interface(env_config, env, interface.observation_key))
        step_limit = _find_step_limit(env)
        self.declares_step_limit = step_limit is not None
        self.max_steps = step_limit or DEFAULT_STEP_LIMIT
        self.steps_per_second = float(env.metadata.get("render_fps") or 30)
        module_name = type(env.unwrapped).__module__
        if module_name.startswith("vizdoom."):  # Its `render_fps` counts the engine's tics.
            self.steps_per_second /= getattr(env.unwrapped, "frame_skip", 1)
        self._reusable = env.metadata.get("reusable", module_name.startswith(_REUSABLE_MODULES))

    def reset(self, seeds: np.ndarray) -> None:
        if not self._reusable:
            _close_envs(self._envs, self._reaper)
        # An environment may start its engine subprocess as late as its first reset.
        with self._reaper.track_children() if len(seeds) > min(self._started_count, len(self._envs)) else nullcontext():
            self._envs += [
                create_gymnasium_env(self._env_config, self._interface.rendered) for _ in seeds[len(self._envs) :]
            ]
            reset_results = [env.reset(seed=int(seed)) for env, seed in zip(self._envs, seeds, strict=False)]
        self._started_count = max(self._started_count, len(seeds))
        self._observations: list[Any] = [observation for observation, _ in reset_results]
        self.infos: list[dict[str, Any]] = [info for _, info in reset_results]
        self._seeds = seeds
        self._step_counts = np.zeros(len(seeds), int)
        self._terminated, self._capped = np.zeros((2, len(seeds)), bool)

    def step(self, env_indices: np.ndarray, actions: np.ndarray, repeat: int) -> StepResult:
        result = StepResult(np.zeros(len(env_indices)), np.zeros(len(env_indices), bool))
        actions = validate_actions(actions, len(env_indices), len(self._interface.action_low))
        for row, env_index in enumerate(env_indices):
            env = self._envs[env_index]
            action = self._interface.to_gymnasium_action(actions[row])
            for _ in range(repeat):
                self._observations[env_index], reward, terminated, truncated, self.infos[env_index] = env.step(action)
                result.rewards[row] += float(reward)
                self._step_counts[env_index] += 1
                if not math.isfinite(result.rewards[row]):
                    raise MindseyeError(
                        f"{self._env_config.env} returned the reward {reward} at step {self._step_counts[env_index]} "
                        f"of the episode with seed {self._seeds[env_index]}; expected a finite number"
                    )
                if terminated or truncated or self._step_counts[env_index] >= self.max_steps:
                    self._terminated[env_index] = terminated and not truncated  # ViZDoom sets both at a timeout.
                    self._capped[env_index] = not (terminated or truncated)
                    result.done[row] = True
                    break
        return result

    def _get_rgb_image(self, env_index: int) -> np.ndarray:
        return self._interface.convert_to_rgb(
            self._envs[env_index].render() if self._interface.rendered else self._observations[env_index]
        )

    def render_frames(self, env_indices: np.ndarray, size: int) -> np.ndarray:
        return np.stack(
            [resize_by_area(self._get_rgb_image(env_index)[: self._interface.rows], size) for env_index in env_indices]
        )

    def render_preview(self, env_index: int) -> np.ndarray:
        return resize_by_area(self._get_rgb_image(env_index), _PREVIEW_SIZE)

    def get_poses(self, env_indices: np.ndarray) -> np.ndarray:
        poses = np.full((len(env_indices), 3), np.nan)
        for pose, env_index in zip(poses, env_indices, strict=True):
            with suppress(KeyError, TypeError, ValueError):  # `info["pose"]` may be absent or in another format.
                pose[:] = np.reshape(self.infos[env_index]["pose"], 3)
        return poses * (1, 1, np.pi / 180)

    def compute_timeout_penalty(self, env_indices: np.ndarray) -> np.ndarray:
        return np.zeros(len(env_indices))

    def get_terminated(self) -> np.ndarray:
        return self._terminated

    def get_outcomes(self) -> dict[str, np.ndarray]:
        outcomes = {} if self.declares_step_limit else {"capped": self._capped.astype(float)}
        return outcomes | self._definition.read_gymnasium_outcomes(self.infos)

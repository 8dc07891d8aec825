"""Inferring an `AgentInterface` from an external Gymnasium environment's spaces."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from mindseye.config.settings import FRAME_SIZE
from mindseye.envs.agent_interface import MAX_IMAGE_SIDE, AgentInterface
from mindseye.errors import MindseyeError

_MIN_IMAGE_SIDE = 8
_MAX_ACTION_SIZE = 256
_CHANNEL_COUNTS = (1, 3)


def _detect_channels_first(space: spaces.Space) -> bool | None:
    """Return True for a channels-first image, False for another grayscale or RGB image, and None for no image."""
    shape = space.shape if isinstance(space, spaces.Box) else ()
    if len(shape) in (2, 3) and min(shape[:2]) >= _MIN_IMAGE_SIDE and shape[2:] in ((), (1,), (3,)):
        return False
    return (len(shape) == 3 and shape[0] in _CHANNEL_COUNTS and min(shape[1:]) >= _MIN_IMAGE_SIDE) or None


def _infer_observation_fields(env_name: str, env: gymnasium.Env, observation_key: str) -> dict[str, Any]:
    """Return the observation fields of `AgentInterface`."""
    space = env.observation_space
    subspaces = dict(space.spaces) if isinstance(space, spaces.Dict) else {"": space}
    image_keys = [key for key, subspace in subspaces.items() if _detect_channels_first(subspace) is not None]
    if observation_key and observation_key not in image_keys:
        raise MindseyeError(
            f"{env_name} has no image under observation_key={observation_key!r}; expected one of {image_keys}"
        )
    if not image_keys:
        if env.render_mode != "rgb_array":
            raise MindseyeError(
                f"{env_name} has observation space {space} and no rgb_array render mode; "
                "expected a grayscale or RGB image from one of them"
            )
        env.reset(seed=0)
        shape = np.shape(env.render())  # type: ignore[arg-type]
        return {"rendered": True, "observation_shape": shape, "rows": shape[0]}
    if len(image_keys) > 1 and not observation_key:
        raise MindseyeError(f"{env_name} has several images and no observation_key; expected one of {image_keys}")
    image_space: spaces.Box = subspaces[observation_key or image_keys[0]]  # type: ignore[assignment]
    channels_first = bool(_detect_channels_first(image_space))
    bounds = (float(image_space.low.min()), float(image_space.high.max()))
    if not (np.isfinite(bounds).all() and bounds[0] < bounds[1]):
        raise MindseyeError(f"{env_name}'s image has bounds {bounds}; expected finite bounds with low < high")
    return {
        "observation_key": observation_key or image_keys[0],
        "observation_shape": tuple(map(int, image_space.shape)),
        "rows": int(image_space.shape[channels_first]),
        "channels_first": channels_first,
        "pixel_range": None if image_space.dtype == np.uint8 and bounds == (0, 255) else bounds,
    }


def _get_action_shape(space: spaces.Space) -> tuple[int, ...] | None:
    return (int(space.n),) if isinstance(space, spaces.Discrete) else space.shape


def _infer_action_fields(env_name: str, space: spaces.Space) -> dict[str, Any]:
    """Return the action fields of `AgentInterface`."""
    shape = _get_action_shape(space) if isinstance(space, spaces.Discrete | spaces.Box) else None
    if not shape or len(shape) != 1 or shape[0] > _MAX_ACTION_SIZE:
        raise MindseyeError(
            f"{env_name} has action space {space}; expected Discrete or a 1-D Box, of size at most {_MAX_ACTION_SIZE}"
        )
    low = -np.ones(shape)
    high = np.ones(shape)
    first_choice = None
    if isinstance(space, spaces.Discrete):
        first_choice = int(space.start)
    elif isinstance(space, spaces.Box) and space.is_bounded() and space.dtype and space.dtype.kind == "f":
        low, high = space.low.astype(float), space.high.astype(float)
    else:
        raise MindseyeError(f"{env_name} has action space {space}; expected a float Box with finite bounds")
    return {
        "action_matrix": tuple(map(tuple, np.diag((high - low) / 2).tolist())),
        "action_offset": tuple(((high + low) / 2).tolist()),
        "action_low": tuple(low.tolist()),
        "action_high": tuple(high.tolist()),
        "action_prior": (0.0,) * shape[0],
        "first_choice": first_choice,
    }


def has_image(space: spaces.Space) -> bool:
    """Return True if `space`, or a subspace of a `Dict`, is a supported grayscale or RGB image."""
    subspaces = space.spaces.values() if isinstance(space, spaces.Dict) else [space]
    return any(_detect_channels_first(subspace) is not None for subspace in subspaces)


def check_no_unsupported_image(env_name: str, space: spaces.Space) -> None:
    """Raise `MindseyeError` if `space` has an image in an unsupported format, such as a frame stack.

    That image is the intended input, and falling back to `render()` could expose hidden state to the agent.
    """
    for subspace in space.spaces.values() if isinstance(space, spaces.Dict) else [space]:
        if isinstance(subspace, spaces.Box) and len(subspace.shape) >= 3:
            raise MindseyeError(
                f"{env_name}'s observation has shape {subspace.shape}; expected one grayscale or RGB image of "
                f"at least {_MIN_IMAGE_SIDE} pixels per side. To train on env.render() instead, pass --render-fallback"
            )


def infer_interface(env_name: str, env: gymnasium.Env, observation_key: str) -> AgentInterface:
    """Return the interface for `env`. Raises `MindseyeError` if its observation or action space is unsupported.

    `observation_key` selects the image in a `Dict` observation. It may be empty if there is only one image.
    """
    action_fields = _infer_action_fields(env_name, env.action_space)
    observation_fields = _infer_observation_fields(env_name, env, observation_key)
    if max(observation_fields["observation_shape"]) > MAX_IMAGE_SIDE:
        raise MindseyeError(
            f"{env_name} has image shape {observation_fields['observation_shape']}; "
            f"expected at most {MAX_IMAGE_SIDE} pixels per side"
        )
    return AgentInterface(frame_size=FRAME_SIZE, **observation_fields, **action_fields)

"""The snapshots of `get_state` and `load_state`: copies of an environment's arrays and random number generators."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from mindseye.conversion import format_value
from mindseye.envs.gymnasium_adapter import Rngs
from mindseye.errors import MindseyeError

State = dict[str, Any]


def copy_state(arrays: dict[str, np.ndarray], rngs: Rngs, seeds: Sequence[int]) -> State:
    """Return a snapshot that shares no memory with `arrays` or `rngs`."""
    return {name: array.copy() for name, array in arrays.items()} | {"rngs": deepcopy(list(rngs)), "seeds": list(seeds)}


def load_state_into(
    state: Any, arrays: dict[str, np.ndarray], env_count: int
) -> tuple[list[np.random.Generator], list[int]]:
    """Copy the snapshot `state` into `arrays`, and return copies of its random number generators and their seeds.

    Raises `MindseyeError`, and changes nothing, if `state` does not match `arrays` and `env_count`.
    """
    expected_names = [*arrays, "rngs", "seeds"]
    if not isinstance(state, Mapping):
        raise MindseyeError(f"state is {format_value(state)}; expected a dict from get_state")
    if set(state) != set(expected_names):
        raise MindseyeError(f"state has the keys {list(state)}; expected {expected_names}, from this class' get_state")
    for name, array in arrays.items():
        value = state[name]
        if not isinstance(value, np.ndarray) or value.dtype != array.dtype:
            raise MindseyeError(f"state[{name!r}] is {format_value(value)}; expected an array from get_state")
        if value.shape != array.shape:
            raise MindseyeError(
                f"state[{name!r}] has shape {value.shape}; expected {array.shape}, "
                "from an environment with the same num_envs and options"
            )
    for name, element_type in (("rngs", np.random.Generator), ("seeds", int)):
        values = state[name]
        if not (isinstance(values, list) and [isinstance(each, element_type) for each in values] == [True] * env_count):
            raise MindseyeError(
                f"state[{name!r}] is {format_value(values)}; expected a list of {env_count} {element_type.__name__}"
            )
    for name, array in arrays.items():
        array[...] = state[name]
    return deepcopy(state["rngs"]), list(state["seeds"])

"""World Models with Generative Query Networks. Importing the package loads neither PyTorch nor Numba."""

from mindseye.api import evaluate, load, load_vision, train
from mindseye.envs.registry import register_gymnasium_envs
from mindseye.errors import MindseyeError

__all__ = ["MindseyeError", "evaluate", "load", "load_vision", "train"]

register_gymnasium_envs()

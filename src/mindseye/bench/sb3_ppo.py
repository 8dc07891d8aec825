"""Time Stable-Baselines3's PPO on one core, in mindseye's CarRacing or in Gymnasium's."""

import argparse

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from mindseye.bench.timing import Timer
from mindseye.interop.sb3 import BatchedVecEnv

_ENV_COUNT = 8
_FEATURE_COUNT = 128
_INTERVAL_COUNT = 5


class SmallFeaturesExtractor(BaseFeaturesExtractor):
    """A small CNN from frames (batch, 3, 96, 96) in [0, 1] to features (batch, 128)."""

    def __init__(self, observation_space: gymnasium.Space) -> None:
        super().__init__(observation_space, _FEATURE_COUNT)
        self.layers = nn.Sequential(
            nn.Conv2d(3, 16, 8, 8),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, 2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 5 * 5, _FEATURE_COUNT),
            nn.ReLU(),
        )

    def forward(self, frames: Tensor) -> Tensor:
        return self.layers(4 * frames - 2)


def _format_returns(returns: list[float]) -> str:
    if not returns:
        return "no episode finished"
    intervals = np.array_split(returns, min(_INTERVAL_COUNT, len(returns)))
    means = ", ".join(f"{interval.mean():.0f}" for interval in intervals)
    return f"mean return in {len(intervals)} consecutive intervals of {len(returns)} episodes: {means}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env_id", metavar="ID", help="mindseye/CarRacing-v0 or CarRacing-v3")
    parser.add_argument("step_count", type=int, metavar="STEPS", help="total number of environment steps")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    create_vector_env = BatchedVecEnv if arguments.env_id.startswith("mindseye") else make_vec_env
    model = PPO(
        "CnnPolicy",
        VecNormalize(create_vector_env(arguments.env_id, _ENV_COUNT), norm_obs=False),
        policy_kwargs={"features_extractor_class": SmallFeaturesExtractor, "log_std_init": -1},
        seed=0,
        n_steps=128,
        batch_size=128,
        n_epochs=3,
        stats_window_size=arguments.step_count,  # Keeps every episode's return.
    )
    with Timer() as timer:
        model.learn(arguments.step_count)
    returns = [episode["r"] for episode in model.ep_info_buffer or ()]
    print(f"{arguments.env_id}: {timer.seconds:.0f} s; {_format_returns(returns)}")


if __name__ == "__main__":
    main()

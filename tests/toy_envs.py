"""Third-party Gymnasium environments, with a variety of observation and action spaces."""

import gymnasium
import numpy as np
from gymnasium import spaces


class BrightHalfEnv(gymnasium.Env):
    """A random half of the image is white at each step. The reward is 1 if the action selects that half.

    A negative `episode_length` never terminates. Episodes with a seed of at least `nan_seed` have NaN rewards.
    """

    def __init__(
        self, observation_type="rgb", action_type="discrete", episode_length=8, render_mode=None, nan_seed=None
    ):
        self._observation_type = observation_type
        self._action_type = action_type
        self._episode_length = episode_length
        self._nan_seed = nan_seed
        self.render_mode = render_mode
        rgb_space = spaces.Box(0, 255, (20, 30, 3), np.uint8)
        vector_space = spaces.Box(0, 1, (2,))
        self.observation_space = {
            "rgb": rgb_space,
            "gray": spaces.Box(0, 255, (20, 30), np.uint8),
            "channels_first": spaces.Box(-1, 1, (1, 20, 30)),
            "dict": spaces.Dict({"speed": vector_space, "camera": rgb_space}),
            "two_images": spaces.Dict({"camera": rgb_space, "other": rgb_space}),
            "rendered": vector_space,
            "vector": vector_space,
            "unbounded": spaces.Box(-np.inf, np.inf, (20, 30, 3)),
        }[observation_type]
        self.metadata = {"render_modes": ["rgb_array"] * (observation_type == "rendered"), "render_fps": 10}
        self.action_space = {
            "discrete": spaces.Discrete(2, start=5),
            "asymmetric": spaces.Box(np.float32([10]), np.float32([14])),
            "unbounded": spaces.Box(-np.inf, np.inf, (1,)),
            "binary": spaces.MultiBinary(2),
        }[action_type]

    def render(self):
        image = np.zeros((20, 30, 3), np.uint8)
        image[:, 15 * self._bright_half :][:, :15] = 255
        return image

    def _sample_observation(self):
        self._bright_half = int(self.np_random.integers(2))
        vector = np.zeros(2, np.float32)
        image = self.render()
        return {
            "rgb": image,
            "gray": image[..., 0],
            "channels_first": image[None, ..., 0].astype(np.float32) / 127.5 - 1,
            "dict": {"speed": vector, "camera": image},
            "two_images": {"camera": image, "other": 0 * image},
        }.get(self._observation_type, vector)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self._remaining_steps = self._episode_length
        return self._sample_observation(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        selected_half = action == 6 if self._action_type == "discrete" else action[0] > 12
        reward = float(selected_half == self._bright_half)
        if self._nan_seed is not None and self.np_random_seed >= self._nan_seed:
            reward = np.nan
        self._remaining_steps -= 1
        return self._sample_observation(), reward, self._remaining_steps == 0, False, {}


BrightHalfEnv.metadata = {"render_modes": ["rgb_array"]}
gymnasium.register("BrightHalf-v0", BrightHalfEnv, disable_env_checker=True)


def create_maze_with_poses():
    return gymnasium.make("mindseye:mindseye/Maze-v0", max_episode_steps=30)

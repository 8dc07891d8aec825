"""Train a GQN agent in ViZDoom's my_way_home, with the mazes' exploration reward. Usage: my_way_home.py DIR"""

import sys
from typing import Any

import gymnasium
import numpy as np
import vizdoom.gymnasium_wrapper

import mindseye

CELL_SIZE = 64  # In Doom's map units.
POSE_VARIABLES = vizdoom.GameVariable.POSITION_X, vizdoom.GameVariable.POSITION_Y, vizdoom.GameVariable.ANGLE


class ExplorationReward(gymnasium.Wrapper):
    """Replaces the reward with the thesis' equation 2.4, and adds `info["pose"]`, which only GQN training reads."""

    def _get_pose(self) -> np.ndarray:
        return np.array([self.unwrapped.game.get_game_variable(variable) for variable in POSE_VARIABLES])

    def _get_cell(self) -> tuple[float, ...]:
        return tuple(self._get_pose()[:2] // CELL_SIZE)

    def reset(self, **options: Any) -> tuple:
        observation, info = self.env.reset(**options)
        self._visited_cells = {self._get_cell()}
        return observation, info | {"pose": self._get_pose()}

    def step(self, action: int) -> tuple:
        observation, _, terminated, truncated, info = self.env.step(action)
        cell = self._get_cell()
        reward = 0 if action == 0 else -0.2 if cell in self._visited_cells else 1
        self._visited_cells.add(cell)
        return observation, reward, terminated, truncated, info | {"pose": self._get_pose()}


def create_env() -> gymnasium.Env:
    options = {"frame_skip": 8, "max_episode_steps": 100, "screen_resolution": "RES_160X120"}
    return ExplorationReward(gymnasium.make("VizdoomMyWayHome-v1", **options))


def run_random_episode(env: gymnasium.Env, seed: int) -> float:
    """Return the return of one episode of random actions."""
    env.reset(seed=seed)
    env.action_space.seed(seed)
    episode_return = 0.0
    terminated = truncated = False
    while not (terminated or truncated):
        _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
        episode_return += reward
    return episode_return


if __name__ == "__main__":
    agent = mindseye.train(
        create_env,
        sys.argv[1],
        vision="gqn",
        vision_steps=2000,
        context_views=2,
        first_pixel_sigma=0.3,
        pixel_sigma=0.1,
        generations=48,
        lenient_generations=40,
        early_whitening=3,
        trials=2,
    )
    score = mindseye.evaluate(agent, env=create_env)
    with create_env() as env:
        random_mean = np.mean([run_random_episode(env, score["seed"] + index) for index in range(score["episodes"])])
    print(f"agent {score['mean']:.1f} +- {score['ci95']:.1f}, random {random_mean:.1f}")

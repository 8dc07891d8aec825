"""A Gymnasium wrapper that replaces frames with an agent's latents and memory state, for any RL algorithm."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.utils import RecordConstructorArgs

from mindseye.errors import MindseyeError
from mindseye.models.agent import Agent


class LatentObservation(gymnasium.Wrapper, RecordConstructorArgs):
    """Replace each observation with [z, h]: the agent's latents, followed by the hidden state of its memory (an LSTM).

    Observations are float32 arrays of shape (latents + memory_size,), and the action space is unchanged. One step is
    one decision: it repeats the action for `agent.architecture.repeat` frames, as in the memory's training data.

    Args:
        env: An environment with the observations and actions that `agent` was trained on.
        agent: The result of `mindseye.load` or `mindseye.train`. Its encoder and memory are used, but not its
            controller. The wrapper keeps the episode state, so several wrappers can share one agent.

    Raises:
        MindseyeError: If `agent` is not an `Agent`.
    """

    def __init__(self, env: gymnasium.Env, agent: Agent) -> None:
        if not isinstance(agent, Agent):
            raise MindseyeError(f"agent is of type {type(agent).__name__}; expected an Agent, from mindseye.load")
        RecordConstructorArgs.__init__(self, agent=agent, _disable_deepcopy=True)
        gymnasium.Wrapper.__init__(self, env)
        self._agent = agent
        self._noise_seed = 0
        observation_size = agent.architecture.latents + agent.architecture.memory_size
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (observation_size,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        """Reset the environment and the memory state.

        Args:
            seed: Seeds the environment, and the noise of an agent that samples its latents.
            options: Passed to the environment's `reset`.

        Returns:
            The observation, of shape (latents + memory_size,), and the environment's info.

        Raises:
            MindseyeError: If the environment's frames do not have the agent's format.
        """
        observation, info = self.env.reset(seed=seed, options=options)
        self._noise_seed = self._noise_seed + 1 if seed is None else seed
        self._state = self._agent.create_state(np.array([self._noise_seed]))
        return self._encode_observation(observation), info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        """Apply `action` for `repeat` frames, or until the episode ends.

        Args:
            action: An element of the environment's action space.

        Returns:
            The observation, of shape (latents + memory_size,), the sum of the frames' rewards, and the last frame's
            `terminated`, `truncated` and info.

        Raises:
            MindseyeError: If `action` does not have the agent's action format.
        """
        total_reward = 0.0
        for _ in range(self._agent.architecture.repeat):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total_reward += float(reward)
            if terminated or truncated:
                break
        with torch.inference_mode():
            agent_action = torch.tensor(self._agent.interface.to_agent_action(action), dtype=torch.float32)[None]
            self._state = self._agent.update_memory_after_action(self._latents, self._state, agent_action)
        return self._encode_observation(observation), total_reward, terminated, truncated, info

    @torch.inference_mode()
    def _encode_observation(self, observation: Any) -> np.ndarray:
        """Return [z, h], and update the stored latents and memory state."""
        frame = self._agent.interface.frame(self.env.render() if self._agent.interface.rendered else observation)
        self._latents = self._agent.encode_batches([torch.from_numpy(frame)[None]], self._state.noise)
        self._state = self._agent.update_memory_before_action(self._latents, self._state)
        return torch.cat([self._latents, self._state.hidden], 1)[0].numpy()

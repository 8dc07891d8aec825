"""The agent: an encoder, a memory and a controller, joined."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mindseye.config.seeds import MAX_SEED
from mindseye.config.settings import Architecture
from mindseye.conversion import convert_floats, convert_integer, format_value
from mindseye.envs.agent_interface import AgentInterface
from mindseye.envs.env_config import EnvConfig
from mindseye.errors import MindseyeError
from mindseye.models.actor_critic import ActorCritic
from mindseye.models.controller import Controller
from mindseye.models.encoder import build_encoder
from mindseye.models.memory import Memory
from mindseye.models.noise import Noise
from mindseye.models.precision import autocast_if_supported
from mindseye.models.vae import sample_latents
from mindseye.models.vision import VisionFactory, build_custom_model
from mindseye.portable import PortableFunction


class AgentState(NamedTuple):
    """What a batch of episodes carries from one decision to the next. Each tensor has a row for each episode."""

    hidden: Tensor
    cell: Tensor
    action: Tensor
    """The latest action, in [-1, 1]."""
    policy_state: Tensor
    """The hidden and cell states of an `ActorCritic`'s LSTM."""
    elapsed_time: Tensor
    """The fraction of `time_horizon` that has passed. It has no column if that is 0."""
    noise: Noise
    inputs: Tensor | None = None
    """The controller's inputs. Like `policy_outputs`, it is set only in the result of `Agent.compute_action`."""
    policy_outputs: tuple[Tensor, Tensor] | None = None
    """The outputs of an `ActorCritic`, and its samples."""

    def select(self, rows: Tensor) -> AgentState:
        hidden, cell, action, policy_state, elapsed_time = (
            tensor.index_select(0, rows) for tensor in self.get_tensors()
        )
        return AgentState(hidden, cell, action, policy_state, elapsed_time, self.noise.select(rows))

    def get_tensors(self) -> tuple[Tensor, ...]:
        """Return the tensors that the next decision depends on."""
        return self.hidden, self.cell, self.action, self.policy_state, self.elapsed_time


def _convert_list(name: str, values: Any) -> list[Any]:
    if not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0 or not (items := list(values)):
        raise MindseyeError(f"{name} is {format_value(values)}; expected a sequence of at least one")
    return items


class Agent(nn.Module):
    """A trained encoder, memory and controller. Call `reset` at the start of an episode, then `act` on every frame.

    `architecture` has the settings that shape the networks, and `interface` the crop and the action mapping.
    """

    weights: Tensor
    """The controller's weights, as one flat vector."""

    def __init__(
        self,
        env_config: EnvConfig,
        interface: AgentInterface,
        architecture: Architecture,
        vision_model: VisionFactory | None = None,
    ) -> None:
        super().__init__()
        self.env_config = env_config.to_storable()
        self.interface = interface
        self.vision_model = None if vision_model is None else PortableFunction(vision_model)
        self.architecture = Architecture(**{f.name: getattr(architecture, f.name) for f in fields(Architecture)})
        custom_model = build_custom_model(architecture, vision_model)
        self.encoder = (
            custom_model.encoder.eval() if custom_model else build_encoder(architecture, interface.frame_size)
        )
        self.memory = Memory(architecture, interface.action_size) if architecture.memory_size else None
        memory_input_sizes = {"z": 0, "z+h": architecture.memory_size, "z+prediction": architecture.latents}
        input_size = architecture.latents + memory_input_sizes[architecture.controller_input]
        input_size += architecture.controller_reads_reward and architecture.controller_input != "z"
        self.memory_input_slice = slice(architecture.latents, input_size)
        """The controller's inputs that come from the memory."""
        input_size += interface.action_size * architecture.controller_reads_action
        self.input_size = input_size + bool(architecture.time_horizon)
        self.controller: Controller | ActorCritic
        if architecture.optimizer == "ppo":
            self.controller = ActorCritic(self.input_size, architecture, interface)
        else:
            self.controller = Controller(self.input_size, architecture.controller_hidden, interface.action_size)
        self.register_buffer("weights", torch.zeros(self.controller.size))
        self.reset()

    def create_state(self, seeds: np.ndarray) -> AgentState:
        """Return the state at the start of one episode for each of `seeds`."""
        architecture = self.architecture
        lstm_size = self.controller.lstm_size if isinstance(self.controller, ActorCritic) else 0
        sizes = (
            *[architecture.memory_size] * 2,
            self.interface.action_size,
            2 * lstm_size,
            min(architecture.time_horizon, 1),
        )
        return AgentState._make(
            [*(self.weights.new_zeros(len(seeds), size) for size in sizes), self._create_noise(seeds), None, None]
        )

    def _create_noise(self, seeds: np.ndarray) -> Noise:
        return Noise(torch.from_numpy(seeds.astype(np.int64)).to(self.weights.device))

    def encode_batches(self, batches: Iterable[Tensor], noise: Noise) -> Tensor:
        """Return z (frames, latents) for `batches` of uint8 frames, with one frame for each episode of `noise`."""
        encoder = self.encoder
        size = self.architecture.latents
        device = self.weights.device
        with autocast_if_supported(device, self.architecture.bfloat16):
            parts = [encoder(frames.to(device)) for frames in batches]
        outputs = (torch.cat(parts) if len(parts) > 1 else parts[0]).float()
        latents = outputs[:, :size]
        if self.architecture.sample_latents:
            latents = sample_latents(latents, outputs[:, size:], noise.normal(size))
        return encoder.whiten(latents)

    @torch.no_grad()
    def encode(self, observations: Iterable[Any]) -> Tensor:
        """Encode observations of the environment.

        Args:
            observations: At least one, each as the environment returns it.

        Returns:
            z, as float32 (observations, latents).

        Raises:
            MindseyeError: An observation has the wrong shape or dtype.
        """
        frames = [self.interface.frame(observation) for observation in _convert_list("observations", observations)]
        return self.encode_frames(np.array(frames))

    @torch.no_grad()
    def encode_frames(self, frames: np.ndarray) -> Tensor:
        """Return z for uint8 frames (count, size, size, 3) that are already cropped and resized."""
        noise = self._create_noise(np.arange(len(frames)))
        return self.encode_batches(torch.from_numpy(frames).split(self.encoder.batch_size), noise)

    @torch.no_grad()
    def predict(self, latents: Any, actions: Iterable[Any]) -> Tensor:
        """Run the memory through one episode from its start.

        Args:
            latents: z at each decision, (decisions, latents).
            actions: The environment's action at each decision.

        Returns:
            The mean z that the memory predicts for `delta` decisions after each decision, (decisions, latents).

        Raises:
            MindseyeError: The agent has no memory, or the shapes do not match.
        """
        if not self.memory:
            raise MindseyeError("predict needs an agent with a memory, but memory_size is 0")
        agent_actions = np.array(
            [self.interface.to_agent_action(action) for action in _convert_list("actions", actions)]
        )
        latents = convert_floats("latents", latents, (len(agent_actions), self.architecture.latents))
        inputs = (torch.from_numpy(values).to(self.weights)[:, None] for values in (latents, agent_actions))
        return self.memory(*inputs).mean()[:, 0]

    def update_memory_before_action(self, latents: Tensor, state: AgentState) -> AgentState:
        """Step a memory that reads the previous action (eq. 3.11)."""
        if self.memory and not self.memory.reads_current_action:
            hidden, cell = self.memory.step(latents, state.action, state.hidden, state.cell)
            return state._replace(hidden=hidden, cell=cell)
        return state

    def update_memory_after_action(self, latents: Tensor, state: AgentState, action: Tensor) -> AgentState:
        """Store `action`, and step a memory that reads the current action."""
        if self.memory and self.memory.reads_current_action:
            hidden, cell = self.memory.step(latents, action, state.hidden, state.cell)
            state = state._replace(hidden=hidden, cell=cell)
        return state._replace(action=action)

    def compute_action(self, latents: Tensor, state: AgentState, weights: Tensor) -> AgentState:
        """Return the next state, which holds the action (eq. 3.7).

        `latents` is (batch, latents), and `weights` (batch or 1, controller.size).
        """
        architecture = self.architecture
        state = self.update_memory_before_action(latents, state)
        inputs = [latents]
        if self.memory and architecture.controller_input != "z":
            if architecture.controller_input == "z+h":
                inputs.append(state.hidden)
            else:
                inputs.append(self.memory.predict(latents, state.hidden).sample(architecture.temperature, state.noise))
            if architecture.controller_reads_reward:
                inputs.append(self.memory.reward(state.hidden))
        if architecture.controller_reads_action:
            inputs.append(state.action)
        if architecture.time_horizon:
            inputs.append(state.elapsed_time)
            state = state._replace(elapsed_time=(state.elapsed_time + 1 / architecture.time_horizon).clamp(max=1))
        joined_inputs = torch.cat(inputs, 1)
        if isinstance(self.controller, ActorCritic):
            outputs, policy_state = self.controller.compute_outputs(weights, joined_inputs, state.policy_state)
            action, samples = self.controller.sample_actions(weights, outputs, state.action, state.noise)
            state = state._replace(policy_state=policy_state, policy_outputs=(outputs, samples))
        else:
            action = self.controller(weights, joined_inputs)
        return self.update_memory_after_action(latents, state._replace(inputs=joined_inputs), action)

    def reset(self, seed: int = 0) -> None:
        """Start an episode. `seed` affects only an agent that samples its latents or its prediction."""
        self._state = self.create_state(np.array([convert_integer("seed", seed, 0, MAX_SEED)]))
        self._frame_count = 0

    @torch.inference_mode()
    def act(self, observation: Any) -> Any:
        """Return the action for the episode's next observation. This crops the frame and repeats actions.

        Args:
            observation: As the environment returns it.

        Returns:
            An element of the environment's action space.

        Raises:
            MindseyeError: `observation` has the wrong shape or dtype.
        """
        frame = self.interface.frame(observation)
        if self._frame_count % self.architecture.repeat == 0:
            latents = self.encode_batches([torch.from_numpy(frame)[None]], self._state.noise)
            self._state = self.compute_action(latents, self._state, self.weights[None])
        self._frame_count += 1
        env_action = self.interface.to_env_actions(self._state.action[0].numpy(force=True))
        return self.interface.to_gymnasium_action(env_action)

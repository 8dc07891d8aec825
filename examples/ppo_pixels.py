"""PPO from pixels on `mindseye/CarRacing-v0`, in one file, in the style of CleanRL: python examples/ppo_pixels.py

The simulator resizes, converts to grayscale, repeats actions and returns tensors, so there are no wrappers.
"""

import argparse
import time

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal

DISCOUNT = 0.98
GAE_LAMBDA = 0.9
CLIP_RANGE = 0.2
VALUE_LOSS_WEIGHT = 0.5
MAX_GRADIENT_NORM = 0.5
REWARD_SCALE = 0.05
TEST_SEED = 1_000_000
FRAME_SIZE = 32
SPEED_UNIT = 50.0  # track units per second
YAW_CHANGE_UNIT = 10.0  # degrees per step


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--iterations", type=int, default=200, help="the number of rollouts, each with an update")
    parser.add_argument("--num-envs", type=int, default=64, help="the number of parallel environments")
    parser.add_argument("--num-steps", type=int, default=64, help="the steps of each environment in a rollout")
    parser.add_argument("--action-repeat", type=int, default=4, help="the frames for which an action is held")
    parser.add_argument("--epochs", type=int, default=3, help="the passes over each rollout")
    parser.add_argument("--minibatch-size", type=int, default=256, help="the steps in each gradient step")
    parser.add_argument("--learning-rate", type=float, default=1e-3, help="Adam's initial rate, which decays to 0")
    parser.add_argument("--evaluate-every", type=int, default=25, help="the iterations between evaluations")
    parser.add_argument("--threads", type=int, default=1, help="the threads of PyTorch and of the renderer")
    parser.add_argument("--device", default="cpu", help="cpu or cuda, for both the simulator and the network")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the weights, the noise and the tracks")
    return parser.parse_args()


class ActorCritic(nn.Module):
    """A Gaussian policy over (steering, gas minus brake) and a value function, on shared features."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(1, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.Flatten()
        )
        self.body = nn.Sequential(nn.Linear(32 * 3 * 3 + 2, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU())
        self.actor = nn.Linear(128, 2)
        self.critic = nn.Linear(128, 1)
        self.log_std = nn.Parameter(torch.full((2,), -0.7))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.orthogonal_(layer.weight, 0.01 if layer is self.actor else 2**0.5)
                nn.init.zeros_(layer.bias)

    def forward(self, frames: Tensor, motions: Tensor) -> tuple[Normal, Tensor]:
        """Map uint8 `frames` (batch, 32, 32) and `motions` (batch, 2) to the policy and the values (batch,)."""
        features = self.body(torch.cat([self.encoder((frames[:, None] - 150.0) / 50), motions], 1))
        return Normal(self.actor(features), self.log_std.exp(), validate_args=False), self.critic(features)[:, 0]


def compute_motions(infos: dict, previous_infos: dict, device: torch.device) -> Tensor:
    """Return (envs, 2): the speed and the last step's change of yaw, which replace a frame stack."""
    yaw_changes = (infos["pose"][:, 2] - previous_infos["pose"][:, 2] + 180) % 360 - 180
    yaw_changes[infos["speed"] < 1e-3] = 0  # After a reset, the previous pose is another episode's.
    motions = np.column_stack([infos["speed"] / SPEED_UNIT, yaw_changes / YAW_CHANGE_UNIT])
    return torch.as_tensor(motions, dtype=torch.float32, device=device)


def to_env_actions(actions: Tensor) -> Tensor:
    """Map (envs, 2) policy outputs to steering, gas and brake. A zero output gives some gas."""
    steering, throttle = actions.unbind(1)
    throttle = throttle + 0.2
    return torch.stack([0.4 * steering.clamp(-1, 1), throttle.clamp(0, 1), 0.5 * (-throttle).clamp(0, 1)], 1)


@torch.no_grad()
def evaluate_policy(network: ActorCritic, envs: gymnasium.vector.VectorEnv) -> float:
    """Return the mean return of the mean action on test tracks. The training episodes then continue unchanged."""
    training_state = envs.get_state()
    frames, infos = envs.reset(seed=TEST_SEED)
    previous_infos = infos
    returns = torch.zeros(envs.num_envs, device=frames.device)
    active_mask = torch.ones_like(returns, dtype=torch.bool)
    while active_mask.any():
        policy, _ = network(frames, compute_motions(infos, previous_infos, frames.device))
        previous_infos = infos
        frames, rewards, terminated, truncated, infos = envs.step(to_env_actions(policy.mean))
        returns += rewards * active_mask
        active_mask &= ~(terminated | truncated)
    envs.load_state(training_state)
    return returns.mean().item()


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(arguments.seed)
    torch.set_num_threads(arguments.threads)
    envs = gymnasium.make_vec(
        "mindseye:mindseye/CarRacing-v0",
        arguments.num_envs,
        frame_size=FRAME_SIZE,
        grayscale=True,
        action_repeat=arguments.action_repeat,
        device=arguments.device,
        num_threads=arguments.threads,
    )
    device = torch.device(arguments.device)
    network = ActorCritic().to(device)
    optimizer = torch.optim.Adam(network.parameters(), arguments.learning_rate, eps=1e-5, fused=True)

    frames, infos = envs.reset(seed=arguments.seed * arguments.num_envs)
    motions = compute_motions(infos, infos, device)
    done = torch.zeros(arguments.num_envs, dtype=torch.bool, device=device)
    print("steps,cpu_seconds,test_return")
    print(f"0,{time.process_time():.0f},{evaluate_policy(network, envs):.0f}", flush=True)
    for iteration in range(1, arguments.iterations + 1):
        # Collect a rollout. The step after an episode's last one only resets, so `valid` excludes it from the loss.
        samples = []
        transitions = []
        with torch.no_grad():
            for _ in range(arguments.num_steps):
                policy, values = network(frames, motions)
                actions = policy.sample()
                samples.append((frames, motions, actions, policy.log_prob(actions).sum(1), values, ~done))
                previous_infos = infos
                frames, rewards, terminated, truncated, infos = envs.step(to_env_actions(actions))
                motions = compute_motions(infos, previous_infos, device)
                done = terminated | truncated
                # A finished lap is not a loss of future reward, so only leaving the field ends the bootstrap.
                off_field = terminated & (rewards < 0)
                transitions.append((REWARD_SCALE * rewards.float(), values, off_field, done))
            _, next_values = network(frames, motions)

        # Generalized advantage estimation. After an episode's last step, `next_values` are of its final frame.
        step_advantages = [torch.zeros_like(next_values)]
        for rewards, values, off_field, episode_ended in reversed(transitions):
            errors = rewards + DISCOUNT * next_values * ~off_field - values
            step_advantages.append(errors + DISCOUNT * GAE_LAMBDA * step_advantages[-1] * ~episode_ended)
            next_values = values
        advantages = torch.cat(step_advantages[:0:-1])
        old_frames, old_motions, old_actions, old_log_probs, old_values, valid = map(
            torch.cat, zip(*samples, strict=True)
        )
        value_targets = old_values + advantages
        advantages = (advantages - advantages[valid].mean()) / (advantages[valid].std() + 1e-8)

        # Minimize the clipped surrogate loss.
        optimizer.param_groups[0]["lr"] = arguments.learning_rate * (1 - (iteration - 1) / arguments.iterations)
        valid_indices = valid.nonzero()[:, 0]
        for _ in range(arguments.epochs):
            shuffled_indices = valid_indices[torch.randperm(len(valid_indices), device=device)]
            for batch in shuffled_indices.chunk(max(len(valid) // arguments.minibatch_size, 1)):
                policy, values = network(old_frames[batch], old_motions[batch])
                ratios = (policy.log_prob(old_actions[batch]).sum(1) - old_log_probs[batch]).exp()
                clipped_ratios = ratios.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE)
                policy_loss = -torch.min(ratios * advantages[batch], clipped_ratios * advantages[batch]).mean()
                value_loss = nn.functional.mse_loss(values, value_targets[batch])
                optimizer.zero_grad()
                (policy_loss + VALUE_LOSS_WEIGHT * value_loss).backward()
                nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM)
                optimizer.step()

        if iteration % arguments.evaluate_every == 0 or iteration == arguments.iterations:
            step_count = iteration * arguments.num_steps * arguments.num_envs
            print(f"{step_count},{time.process_time():.0f},{evaluate_policy(network, envs):.0f}", flush=True)
    envs.close()


if __name__ == "__main__":
    main()

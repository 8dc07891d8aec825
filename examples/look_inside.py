"""Encode frames, predict latents, and have a GQN predict a new view. Usage: look_inside.py RACING_RUN OUT.png"""

import sys

import gymnasium
import numpy as np
import torch
from PIL import Image

import mindseye

agent = mindseye.load(sys.argv[1])
gqn = mindseye.load_vision(sys.argv[1])
env = gymnasium.make("mindseye/CarRacing-v0")
observation, _ = env.reset(seed=1_000_000_000)
observations = []
actions = []
for _ in range(60):
    observations.append(observation)
    for _ in range(agent.architecture.repeat):
        action = agent.act(observation)
        observation, *_ = env.step(action)
    actions.append(action)

latents = agent.encode(observations)
predicted_frame = gqn.decode(agent.predict(latents, actions)[-1:])[0]

frame = torch.from_numpy(agent.interface.frame(observations[-1]))
poses = torch.tensor([[0, 0, 0], [1.0, 0, 0.3]])  # The frame's pose, then a query to its right that is rotated left.
query_frame = gqn.imagine(frame[None, None], poses[None])[0]
Image.fromarray(np.hstack([frame, predicted_frame, query_frame])).save(sys.argv[2])

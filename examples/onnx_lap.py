"""Drive a lap with an exported agent, without torch. Usage: onnx_lap.py AGENT.onnx"""

import sys

import gymnasium
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])
env = gymnasium.make("mindseye:mindseye/CarRacing-v0")
frame, _ = env.reset(seed=1_000_000_000)
state = np.zeros(session.get_inputs()[1].shape, np.float32)
episode_return = 0.0
terminated = truncated = False
while not (terminated or truncated):
    action, state = session.run(None, {"frame": frame, "state": state})
    frame, reward, terminated, truncated, info = env.step(action)
    episode_return += reward
print(f"{episode_return:.1f}", info)

"""Adapters for other libraries: Gymnasium, Stable-Baselines3 and ONNX."""

"""Environments behind the `BatchedEnv` protocol. They use NumPy and Numba; only the CUDA modules import PyTorch."""

"""The neural networks: PyTorch modules with no I/O."""

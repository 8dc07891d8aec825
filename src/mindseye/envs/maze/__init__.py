"""First-person mazes with DeepMind Lab's geometry, camera and movement."""

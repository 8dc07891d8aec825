"""The maze task on the DeepMind Lab engine."""

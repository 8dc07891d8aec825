"""Settings, presets, compute options and random streams."""

"""Run directories, agent files and their serialization format."""

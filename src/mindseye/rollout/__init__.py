"""Running episodes: the one rollout loop, the environments that it reads, shards and workers."""

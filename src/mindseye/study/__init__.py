"""Studies: sweeps of training runs over settings and seeds."""

"""Any Gymnasium environment that is not built in."""

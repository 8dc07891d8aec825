"""Training a run: its plan, the stage runner and the stages."""

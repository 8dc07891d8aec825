"""A batched, headless reimplementation of Gymnasium's CarRacing-v3."""

"""Saves and loads the state of training, without knowing the trainer. `docs/checkpoints.md` has the format."""

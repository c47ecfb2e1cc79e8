"""The training loop, with its data preparation, optimizer and evaluation. It knows nothing of any one task."""

"""The loop, and what it stands on. It knows nothing of any one task."""

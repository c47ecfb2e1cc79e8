"""Connects the planner to a cluster. Start at `reconciler.py`."""

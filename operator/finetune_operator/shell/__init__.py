"""Connects the planner to a cluster. Start at `reconcile.py`."""

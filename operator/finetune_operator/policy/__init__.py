"""Decides what a job may ask for. It does no I/O. Start at `allow.py`."""

"""Looks at the start of a data file, and suggests a job for it. It imports no torch. Start at `job.py`."""

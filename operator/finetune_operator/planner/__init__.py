"""Every decision about a job, as pure functions: no I/O and no clock. Start at `plan.py`."""

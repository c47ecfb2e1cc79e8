"""Builds the manifests of a job's pods, Service and PodGroups. It does no I/O. Start at `manifests.py`."""

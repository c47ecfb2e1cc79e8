"""Runs jobs on a cluster, through its API server."""

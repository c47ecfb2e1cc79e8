"""Runs a job on this machine. The planner decides, as on a cluster, and its pods are processes."""

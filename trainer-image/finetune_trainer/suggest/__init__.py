"""Reads a data file, and suggests a job for it. It imports no torch, unless it is to check a model."""

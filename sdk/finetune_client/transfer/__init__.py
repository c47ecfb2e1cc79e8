"""Moves files to a job and from it: data, project folders, tables and outputs."""

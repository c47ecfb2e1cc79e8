"""Turns a function into a script. It is source and no pickle, because the pod's Python is not the notebook's."""

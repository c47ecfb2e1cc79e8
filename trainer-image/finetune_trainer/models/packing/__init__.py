"""Sequence packing: runs the model of transformers itself on rows laid end to end, so no padding is computed."""

"""Loads pretrained models, and packs their input sequences."""

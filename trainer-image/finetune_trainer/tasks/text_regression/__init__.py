"""Regression: a number for one text, or for a pair."""

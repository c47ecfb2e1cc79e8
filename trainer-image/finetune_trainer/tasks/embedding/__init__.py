"""Sentence embeddings, for search and similarity."""

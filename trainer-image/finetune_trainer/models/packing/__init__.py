"""The fast path: the model of transformers itself, run on rows that lie end to end with no padding."""

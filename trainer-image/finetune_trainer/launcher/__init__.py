"""The first process of a pod: it runs torchrun, serves progress, and reports the outcome."""

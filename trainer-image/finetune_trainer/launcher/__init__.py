"""The first process of a pod. It starts and supervises the ranks, serves their progress, and reports the outcome."""

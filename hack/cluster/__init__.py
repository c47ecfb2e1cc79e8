"""A throwaway Kubernetes control plane for tests. Run it with `python -m hack.cluster COMMAND`."""

"""The operator beside Kubernetes' Job controller, on a real control plane. Run it with `make bench-operator`."""

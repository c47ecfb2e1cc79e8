"""The places where a job can run: a Kubernetes cluster, or this machine."""

"""A Kubernetes DRA driver that shares NVIDIA GPUs."""

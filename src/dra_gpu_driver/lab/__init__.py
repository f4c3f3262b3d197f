"""A real one-node Kubernetes with simulated GPUs."""

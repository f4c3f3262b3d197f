"""Kubernetes' CEL device selectors."""

"""The web UI and the cluster's metrics."""

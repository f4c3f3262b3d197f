"""The node daemon: settings, wiring, metrics and probes."""

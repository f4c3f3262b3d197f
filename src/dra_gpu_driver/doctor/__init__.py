"""Checks a cluster and its nodes, and names the fix for each finding."""

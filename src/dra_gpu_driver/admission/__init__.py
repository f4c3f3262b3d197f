"""Converts other systems' manifests, and corrects and checks claims before they are stored."""

"""Quantities, devices and claims: parsed once, with no I/O."""

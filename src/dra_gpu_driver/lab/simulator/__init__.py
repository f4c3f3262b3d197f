"""A stand-in for the NVIDIA driver, below the library boundary."""

"""GPUs become ResourceSlices, and the API server is kept equal to them."""

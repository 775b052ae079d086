"""Training and search on CUDA, where kernel launch overhead exceeds the kernels' run time."""

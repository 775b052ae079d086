"""The int8 CPU backend: one Numba call per decoder step, where torch's per-operator overhead would dominate."""

"""The caller's own programs, and launches of their kernels."""

"""The kernel protocol, the built-in kernels and graphs."""

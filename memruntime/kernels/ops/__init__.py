"""The built-in kernels, each beside its OpenCL source."""

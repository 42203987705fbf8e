"""One OpenCL device: finding it, what its driver can be trusted with, and its queue and memory."""

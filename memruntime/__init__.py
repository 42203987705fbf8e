"""Pooled OpenCL memory with buffer and texture views that agree."""

"""Copies and fills between host arrays, buffers and images."""

"""The `memruntime` commands."""

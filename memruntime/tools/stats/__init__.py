"""`memruntime stats`: reports on traces, snapshots and scripts."""

"""Pool policies, statistics and the static planner: arithmetic on offsets, with no OpenCL."""

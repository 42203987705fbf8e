"""Writes past the end of a tensor on purpose, to show that a report from Oclgrind fails the run."""

import memruntime as mr

SOURCE = "kernel void overrun(global int *out) { out[get_global_id(0)] = 1; }"

with mr.MemoryManager() as manager:
    manager.compile(SOURCE).overrun(5, manager.empty(4, "int32"))

mr.MemoryManager().close()  # a later context must not wipe the report

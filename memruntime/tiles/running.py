"""Runs a job on its managers: the first on the caller's thread, and each other on one of its own."""

from collections.abc import Sequence

import numpy as np

from memruntime.manager import MemoryManager
from memruntime.tiles.job import Job
from memruntime.tiles.operands import Operand
from memruntime.tiles.pipeline import Pipeline
from memruntime.tiles.sizing import Sizer


def run(job: Job, managers: Sequence[MemoryManager], reads_while_writing: bool = True) -> Operand:
    """Gives the job's `out`. However it ends, no thread or transfer is left at work."""
    failures = job.crew.failures
    try:
        if job.region.size:
            _share_out(job, managers, reads_while_writing)
        job.end()
    except BaseException as error:
        failures.append(error)
        job.end()
    if failures:
        failures.sort(key=lambda each: not isinstance(each, KeyboardInterrupt))
        try:
            raise failures[0]
        finally:
            failures.clear()  # or the traceback, which holds tensors, would be in a cycle
    dtype = job.sources[0].dtype if job.dtype is None else job.dtype
    return job.out or Operand(np.empty(job.region.shape, dtype))


def _share_out(job: Job, managers: Sequence[MemoryManager], reads_while_writing: bool) -> None:
    if (block := job.recipe.tile) is not None:
        pipelines = [Pipeline(job, manager, block, None) for manager in managers]
    else:
        sizer = Sizer(job.recipe, job.region.shape, job.sources, job.out, job.dtype)
        tiles = {manager: sizer.tile_for(manager, len(managers)) for manager in managers}
        pipelines = [Pipeline(job, manager, tile, sizer) for manager, tile in tiles.items()]
        block = sizer.block_for(tiles)
    job.begin(block, reads_while_writing)
    for pipeline in pipelines:  # so that each has a share, however soon the others start
        pipeline.take_work()
    first, *others = pipelines
    replies = []
    for index, pipeline in enumerate(others, 1):
        job.crew.hire(f"device-{index}")
        replies.append(job.crew.submit(f"device-{index}", pipeline.run))
    first.run()
    for reply in replies:
        reply.get()

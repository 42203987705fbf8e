"""The library without what macOS and Windows lack."""

import pytest
from platforms import run_script

BARE = """
import mmap, psutil, numpy.random

for name in "fork", "register_at_fork", "sched_getaffinity", "sysconf":
    vars(os).pop(name, None)
for name in [name for name in vars(mmap) if name.startswith("MADV_")]:
    delattr(mmap, name)

class Pages(mmap.mmap):
    @property
    def madvise(self):
        raise AttributeError("madvise")

mmap.mmap, sys.platform = Pages, "darwin" if sys.platform == "linux" else sys.platform
for name in "IMAGE_PITCH_ALIGNMENT", "IMAGE_BASE_ADDRESS_ALIGNMENT":
    if hasattr(cl.device_info, name):
        delattr(cl.device_info, name)
psutil.virtual_memory = lambda memory=psutil.virtual_memory(): memory

import memruntime as mr

with mr.MemoryManager(paths=sys.argv[1]) as manager:
    data = np.random.default_rng(0).integers(0, 256, (1536, 1024, 4), np.uint8)
    for scope in "global", "global.texture":
        assert (manager.asarray(data, scope=scope).numpy() == data).all()
"""


@pytest.mark.parametrize("paths", ["", "gpu,image_kernels=0", "mobile"])
def test_large_transfers_without_fork_affinity_or_madvise(paths):
    run_script(BARE, paths)

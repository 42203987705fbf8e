"""loopy, unmodified, on memruntime's pool: `pip install loopy`, then run this file.

Any library that takes pyopencl's `allocator=` works the same way. To see where its memory goes:
`memruntime stats --run examples/loopy_client.py`.
"""

import gc

import loopy as lp
import numpy as np
import pyopencl.array as cl_array

import memruntime as mr

# Two passes, with a temporary between them that loopy allocates by itself.
SMOOTH_TWICE = """
<> once[i] = (signal[i] + signal[i + 1]) / 2  {id=first}
... gbarrier {id=between, dep=first}
twice[j] = (once[j] + once[j + 1]) / 2  {dep=between}
"""


def make_kernel() -> lp.TranslationUnit:
    kernel = lp.make_kernel(
        ["{[i]: 0 <= i < n - 1}", "{[j]: 0 <= j < n - 2}"],
        SMOOTH_TWICE,
        assumptions="n > 2",
        lang_version=(2018, 2),
    )
    kernel = lp.set_temporary_address_space(kernel, "once", "global")
    for index in "ij":
        kernel = lp.split_iname(kernel, index, 64, outer_tag="g.0", inner_tag="l.0")
    return kernel


def main() -> None:
    rng = np.random.default_rng(0)
    with mr.MemoryManager() as manager:
        allocator = manager.allocator()
        smooth_twice = make_kernel().executor(manager.context)
        for length in rng.integers(1_000, 100_000, 50):
            host = rng.random(length, np.float32)
            signal = cl_array.to_device(manager.queue, host, allocator=allocator)
            event, (twice,) = smooth_twice(manager.queue, signal=signal, allocator=allocator)
            expected = np.convolve(host, [0.25, 0.5, 0.25], "valid")
            np.testing.assert_allclose(twice.get(), expected, rtol=1e-6)
        del signal, twice, event  # the event keeps the temporary alive
        gc.collect()  # a first build can leave that call's arguments in a cycle
        stats = allocator.stats()
    print(
        f"loopy agrees with NumPy: {stats.allocations} allocations, "
        f"{stats.driver_allocations} from the driver, {stats.requested_bytes} bytes still live"
    )


if __name__ == "__main__":
    main()

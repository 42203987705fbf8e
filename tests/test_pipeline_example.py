import runpy
from pathlib import Path

import numpy as np
import pytest

import memruntime as mr
from memruntime.tools.bench import pipeline

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "photo_pipeline.py"))
PHOTOS = pipeline.make_photos(count=4, longest=30)


def test_the_example_runs(capsys):
    EXAMPLE["main"](largest=24, side=8)
    assert capsys.readouterr().out.count("batch (8, 3, 8, 8) agrees with NumPy") == 3


def test_the_example_and_the_benchmark_do_one_job(any_manager):
    compiled = EXAMPLE["build"](len(PHOTOS), (30, 30), (8, 8)).compile(any_manager)
    pipeline.check(compiled.run(PHOTOS)["batch"], PHOTOS, 8)
    np.testing.assert_allclose(
        EXAMPLE["with_numpy"](PHOTOS, (8, 8)), pipeline.expected(PHOTOS, 8), atol=1e-5
    )


@pytest.mark.parametrize("way", [None, *pipeline.WAYS])
def test_each_side_of_the_benchmark_agrees_with_numpy(manager, way):
    job = manager.queue, PHOTOS, 8
    side = pipeline.with_pyopencl(*job, way) if way else pipeline.with_memruntime(*job)
    batch = side.run()
    pipeline.check(batch, PHOTOS, 8)
    assert side.peak_bytes() > batch[0].nbytes
    with pytest.raises(mr.CorruptionError):
        pipeline.check(batch[::-1], PHOTOS, 8)

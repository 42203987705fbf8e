"""Blur a volume from Zarr to Zarr, alone and then on a Dask cluster, and check both with SciPy.

It needs the `dask` extra, zarr and scipy.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import zarr
from distributed import Client
from scipy import ndimage

import memruntime as mr

SIGMA, RADIUS = 1.5, 6

BLUR = """
kernel void blur(global const float *in, global float *out, constant float *weights, int axis) {
    const int stride = axis == 0 ? 1 : get_global_size(0) * (axis == 1 ? 1 : get_global_size(1));
    const int at = get_global_id(axis), last = get_global_size(axis) - 1;
    const int i = (get_global_id(2) * get_global_size(1) + get_global_id(1)) * get_global_size(0)
                  + get_global_id(0);
    float sum = 0;
    for (int k = -RADIUS; k <= RADIUS; k++)
        sum += weights[k + RADIUS] * in[i + (clamp(at + k, 0, last) - at) * stride];
    out[i] = sum;
}
"""


def gaussian(tile: mr.Tensor) -> mr.Tensor:
    """Written as if the tile were the whole volume. The halo makes that true."""
    manager = tile.manager
    program = manager.compile(BLUR, f"-DRADIUS={RADIUS}")
    bell = np.exp(-0.5 * (np.arange(-RADIUS, RADIUS + 1) / SIGMA) ** 2)
    weights = manager.asarray(bell / bell.sum(), "float32")
    for axis in range(3):
        source, tile = tile, manager.empty_like(tile)
        program.blur(tile.shape[::-1], source, tile, weights, axis)
    return tile


def filter_alone(source: zarr.Array, out: zarr.Array) -> None:
    mr.map_tiles(gaussian, source, out=out, halo=RADIUS)


def filter_with_dask(source: zarr.Array, out: zarr.Array) -> None:
    mr.map_tiles(gaussian, da.from_zarr(source), halo=RADIUS).store(out, lock=False)


def local_cluster(workers: int, **options: Any) -> Client:
    """While one of a worker's threads has the device, the other reads or writes."""
    return Client(
        n_workers=workers,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # its health checks, on any port
        **options,
    )


def main(side: int = 256, workers: int = 2) -> None:
    volume = np.random.default_rng(0).random((side,) * 3, np.float32)
    expected = ndimage.gaussian_filter(volume, SIGMA, mode="nearest", radius=RADIUS)
    layout = {"shape": volume.shape, "chunks": (side // 2,) * 3, "dtype": volume.dtype}
    with tempfile.TemporaryDirectory() as folder, local_cluster(workers):
        source = zarr.open_array(str(Path(folder, "volume.zarr")), mode="w", **layout)
        source[...] = volume
        for way in filter_alone, filter_with_dask:
            out = zarr.open_array(str(Path(folder, f"{way.__name__}.zarr")), mode="w", **layout)
            started = time.perf_counter()
            way(source, out)
            seconds = time.perf_counter() - started
            np.testing.assert_allclose(out[...], expected, atol=1e-5)
            print(f"{way.__name__}: {volume.shape} in {seconds:.1f} s, and it agrees with SciPy")


if __name__ == "__main__":
    main()

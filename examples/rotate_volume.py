"""Rotating a volume with the sampler's trilinear interpolation, checked against SciPy.

pip install scipy
python examples/rotate_volume.py
"""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

import memruntime as mr

SOURCE = """
constant sampler_t BLEND = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP_TO_EDGE | CLK_FILTER_LINEAR;

// Each row of the affine map gives one coordinate of the source, in NumPy's order of axes.
kernel void transform(read_only image3d_t volume, global float *out, global const float4 *rows) {
    int x = get_global_id(0), y = get_global_id(1), z = get_global_id(2);
    float4 at = (float4)(z, y, x, 1);
    float4 from = (float4)(dot(rows[2], at), dot(rows[1], at), dot(rows[0], at), 0);
    int index = (z * get_image_height(volume) + y) * get_image_width(volume) + x;
    out[index] = read_imagef(volume, BLEND, from + 0.5f).x;  // texel centres are at halves
}
"""


def about_centre(shape, degrees):
    """The 3 x 4 map from each voxel of the result to its place in the source."""
    matrix = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    centre = (np.array(shape) - 1) / 2
    return np.column_stack([matrix, centre - matrix @ centre])


def transform(manager, array, affine):
    volume = manager.asarray(array, "float32", scope="global.texture-3d")
    out, rows = manager.empty(volume.shape), manager.asarray(affine, "float32")
    manager.compile(SOURCE).transform(volume.extent, volume, out, rows)
    return out.numpy()


def main(manager, shape=(96, 128, 112)):
    array = ndimage.gaussian_filter(np.random.default_rng(0).random(shape, "float32"), 1)
    affine = about_centre(shape, (30, -20, 10))
    expected = ndimage.affine_transform(array, affine, order=1, mode="nearest")
    error = np.abs(transform(manager, array, affine) - expected).max() / np.ptp(array)
    assert error < 3 / 256, error  # on a GPU, the weights of each axis have 8 bits
    print(f"The rotated volume agrees with SciPy, within {error:.1e} of its range.")


if __name__ == "__main__":
    main(mr.MemoryManager())

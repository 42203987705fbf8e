// Kernels that show what the device really holds. The global size is rounded up to whole groups.

kernel void copy_bytes(global uchar *target, global const uchar *source, long count, long run) {
    long first = get_global_id(0) * run;
    for (long i = first; i < min(first + run, count); i++) target[i] = source[i];
}

#ifdef __IMAGE_SUPPORT__

#define AT (int4)((int)get_global_id(0), (int)get_global_id(1), (int)get_global_id(2), 0)
#define INDEX (((long)at.z * size.y + at.y) * size.x + at.x)

// `sample` puts the image's own width, height and depth after the last texel.
#define SAMPLE(name, type, place, depth, suffix, texel)                                            \
    kernel void sample_##name##_##suffix(read_only type image, global texel *out, int4 size) {     \
        int4 at = AT;                                                                              \
        if (at.x >= size.x || at.y >= size.y) return;                                              \
        out[INDEX] = read_image##suffix(image, place);                                             \
        if (INDEX == 0)                                                                            \
            out[(long)size.z * size.y * size.x] =                                                  \
                (texel)(get_image_width(image), get_image_height(image), depth, 0);                \
    }
// `draw` writes the first `size.w` rows, counted through the planes.
#define DRAW(name, type, place, suffix, texel)                                                     \
    kernel void draw_##name##_##suffix(write_only type image, global const texel *in, int4 size) { \
        int4 at = AT;                                                                              \
        if (at.x >= size.x || at.y >= size.y || at.z * size.y + at.y >= size.w) return;            \
        write_image##suffix(image, place, in[INDEX]);                                              \
    }

SAMPLE(plane, image2d_t, at.xy, 1, f, float4)
SAMPLE(plane, image2d_t, at.xy, 1, i, int4)
SAMPLE(plane, image2d_t, at.xy, 1, ui, uint4)
DRAW(plane, image2d_t, at.xy, f, float4)
DRAW(plane, image2d_t, at.xy, i, int4)
DRAW(plane, image2d_t, at.xy, ui, uint4)

SAMPLE(layers, image2d_array_t, at, (int)get_image_array_size(image), f, float4)
SAMPLE(layers, image2d_array_t, at, (int)get_image_array_size(image), i, int4)
SAMPLE(layers, image2d_array_t, at, (int)get_image_array_size(image), ui, uint4)
DRAW(layers, image2d_array_t, at, f, float4)
DRAW(layers, image2d_array_t, at, i, int4)
DRAW(layers, image2d_array_t, at, ui, uint4)

SAMPLE(volume, image3d_t, at, get_image_depth(image), f, float4)
SAMPLE(volume, image3d_t, at, get_image_depth(image), i, int4)
SAMPLE(volume, image3d_t, at, get_image_depth(image), ui, uint4)
#ifdef WRITE_VOLUMES
#pragma OPENCL EXTENSION cl_khr_3d_image_writes : enable
DRAW(volume, image3d_t, at, f, float4)
DRAW(volume, image3d_t, at, i, int4)
DRAW(volume, image3d_t, at, ui, uint4)
#endif

#endif

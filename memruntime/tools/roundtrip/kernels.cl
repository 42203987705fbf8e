// Kernels that show what the device really holds. The global size is rounded up to whole groups.

kernel void copy_bytes(global uchar *target, global const uchar *source, long count, long run) {
    long first = get_global_id(0) * run;
    for (long i = first; i < min(first + run, count); i++) target[i] = source[i];
}

#ifdef __IMAGE_SUPPORT__

// `sample` puts the image's own width and height after the last texel.
#define IMAGE_KERNELS(suffix, texel)                                                           \
    kernel void sample_##suffix(read_only image2d_t image, global texel *out, int2 extent) {   \
        int2 at = (int2)(get_global_id(0), get_global_id(1));                                  \
        if (at.x >= extent.x || at.y >= extent.y) return;                                      \
        out[(long)at.y * extent.x + at.x] = read_image##suffix(image, at);                     \
        if (at.x == 0 && at.y == 0)                                                            \
            out[(long)extent.y * extent.x] =                                                   \
                (texel)(get_image_width(image), get_image_height(image), 0, 0);                \
    }                                                                                          \
    kernel void draw_##suffix(write_only image2d_t image, global const texel *in, int2 extent) { \
        int2 at = (int2)(get_global_id(0), get_global_id(1));                                  \
        if (at.x >= extent.x || at.y >= extent.y) return;                                      \
        write_image##suffix(image, at, in[(long)at.y * extent.x + at.x]);                      \
    }

IMAGE_KERNELS(f, float4)
IMAGE_KERNELS(i, int4)
IMAGE_KERNELS(ui, uint4)

#endif

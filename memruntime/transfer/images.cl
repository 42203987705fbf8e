// Moves texels between dense buffers and images. T is the unsigned type of one channel's bits.
// The caller sees CHANNELS channels, and the image has STORED. ONE is the bits of a missing alpha.

typedef struct {
    long source_start, target_start;  // in a buffer, counting T
    int width, height;                // of the rectangle
    int x, y;                         // its corner in the image
    int source_x, source_y, source_width;  // the other rectangle, from image to image
    int plane_height, planes, first_plane, last_plane;  // see PLANAR
    int rows, source_rows, unused;  // in each plane of a deep image; `y` counts those of all
} Move;

#ifdef RUN

// Padding between buffers, with RUN texels for each work item. Every driver does this exactly.
#define EACH_TEXEL                                                          \
    const long first = (long)get_global_id(0) * RUN;                        \
    const int count = min((long)RUN, (long)move.width * move.height - first); \
    for (int i = 0; i < count; i++)

kernel void pad(global const T *restrict source, global T *restrict target, const Move move) {
    EACH_TEXEL {
#pragma unroll
        for (int c = 0; c < STORED; c++)
            target[move.target_start + (first + i) * STORED + c] =
                c < CHANNELS ? source[move.source_start + (first + i) * CHANNELS + c]
                             : (T)(c == 3 ? ONE : 0);
    }
}

kernel void unpad(global const T *restrict source, global T *restrict target, const Move move) {
    EACH_TEXEL {
#pragma unroll
        for (int c = 0; c < CHANNELS; c++)
            target[move.target_start + (first + i) * CHANNELS + c] =
                source[move.source_start + (first + i) * STORED + c];
    }
}

#else

// SOURCE and TARGET are 2, 3 or ARRAY. The other side of a `store` or a `load` is the same.
#if SOURCE == 3 || TARGET == 3
#ifdef cl_khr_3d_image_writes
#pragma OPENCL EXTENSION cl_khr_3d_image_writes : enable
#endif
#endif
#define IMAGE_2 image2d_t
#define IMAGE_3 image3d_t
#define IMAGE_ARRAY image2d_array_t
#define AT_2(x, y, rows) (int2)(x, y)
#define AT_3(x, y, rows) (int4)(x, (uint)(y) % (uint)rows, (uint)(y) / (uint)rows, 0)
#define AT_ARRAY AT_3
#define FROM(x, y, rows) JOIN(AT_, SOURCE)(x, y, rows)
#define TO(x, y) JOIN(AT_, TARGET)(x, y, move.rows)

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define READ JOIN(read_image, ACCESS)
#define WRITE JOIN(write_image, ACCESS)

// Between a channel's bits and the value that the image functions use. OpenCL lets these lose NaN
// payloads and denormals, so the host tests each format before it relies on them.
#if defined(FLOAT32)
#define VALUE float
#define DECODE(bits) as_float(bits)
#define ENCODE(value) as_uint(value)
#elif defined(FLOAT16)
#define VALUE float
float DECODE(ushort bits) {
    const uint special = (uint)(bits & 0x8000) << 16 | 0x7f800000 | (uint)(bits & 0x3ff) << 13;
    return (bits & 0x7c00) == 0x7c00 ? as_float(special) : vload_half(0, (private half *)&bits);
}
ushort ENCODE(float value) {
    const uint bits = as_uint(value);
    ushort rounded;
    vstore_half_rte(value, 0, (private half *)&rounded);
    return isnan(value) ? (bits >> 16 & 0x8000) | 0x7c00 | (bits >> 13 & 0x3ff) : rounded;
}
#elif defined(SCALE)
#define VALUE float
#define DECODE(bits) ((NUMBER)(bits) * (1.0f / SCALE))
#define ENCODE(value) (T) convert_int_rte((value) * SCALE)
#else
#define VALUE WHOLE
#define DECODE(bits) (WHOLE)(NUMBER)(bits)
#define ENCODE(value) (T)(value)
#endif
#define TEXEL JOIN(VALUE, 4)

// One load or store for a whole texel, which the host has checked is aligned.
#if CHANNELS == 2 || CHANNELS == 4
typedef union { JOIN(T, CHANNELS) whole; T channel[CHANNELS]; } Bits;
#else
typedef struct { T channel[CHANNELS]; } Bits;
#endif

// Narrow texels take several to a work item, to keep enough bytes in flight.
#define EACH_PLACE                                                                      \
    const int y = get_global_id(1) + get_global_id(2) * get_global_size(1);                                                   \
    const int left = get_group_id(0) * get_local_size(0) * EACH + get_local_id(0);      \
    _Pragma("unroll") for (int k = 0, x = left; k < EACH; k++, x += get_local_size(0))  \
        if (x < move.width && y < move.height)

// With PLANAR, the buffer holds each channel as a plane of its own, as in NCHW. The image is a stack of
// bands of `plane_height` rows. Each `planes` planes fill as many bands as they need, of which only
// the planes from `first_plane` to `last_plane` are in the buffer.
#define EACH_PLANE                                                                      \
    const int band = y / move.plane_height, bands = (move.planes + CHANNELS - 1) / CHANNELS; \
    const int kept = move.last_plane - move.first_plane + 1;                            \
    _Pragma("unroll") for (int c = 0, plane = band % bands * CHANNELS; c < CHANNELS; c++, plane++) \
        if (move.first_plane <= plane && plane <= move.last_plane)
#define IN_PLANE                                                                        \
    (((long)(band / bands * kept + plane - move.first_plane) * move.plane_height +      \
      y % move.plane_height) * move.width + x)

kernel void store(global const T *restrict source, write_only JOIN(IMAGE_, TARGET) target, const Move move) {
    EACH_PLACE {
#ifdef PLANAR
        Bits bits;
#pragma unroll
        for (int c = 0; c < CHANNELS; c++) bits.channel[c] = 0;
        EACH_PLANE bits.channel[c] = source[move.source_start + IN_PLANE];
#else
        const Bits bits = ((global const Bits *)(source + move.source_start))[(long)y * move.width + x];
#endif
        VALUE v[4] = {0, 0, 0, 1};
#pragma unroll
        for (int c = 0; c < CHANNELS; c++) v[c] = DECODE(bits.channel[c]);
        WRITE(target, TO(move.x + x, move.y + y), (TEXEL)(v[0], v[1], v[2], v[3]));
    }
}

kernel void load(read_only JOIN(IMAGE_, SOURCE) source, global T *restrict target, const Move move) {
    EACH_PLACE {
        const TEXEL texel = READ(source, FROM(move.x + x, move.y + y, move.rows));
        const VALUE v[4] = {texel.x, texel.y, texel.z, texel.w};
        Bits bits;
#pragma unroll
        for (int c = 0; c < CHANNELS; c++) bits.channel[c] = ENCODE(v[c]);
#ifdef PLANAR
        EACH_PLANE target[move.target_start + IN_PLANE] = bits.channel[c];
#else
        ((global Bits *)(target + move.target_start))[(long)y * move.width + x] = bits;
#endif
    }
}

// The rectangles hold the same number of texels, but may differ in width.
kernel void transfer(read_only JOIN(IMAGE_, SOURCE) source, write_only JOIN(IMAGE_, TARGET) target, const Move move) {
    EACH_PLACE {
        int2 at = (int2)(x, y);
        if (move.source_width != move.width) {
            const uint flat = (uint)y * move.width + x;
            at = (int2)(flat % move.source_width, flat / move.source_width);
        }
        at += (int2)(move.source_x, move.source_y);
        const TEXEL texel = READ(source, FROM(at.x, at.y, move.source_rows));
        WRITE(target, TO(move.x + x, move.y + y), texel);
    }
}

#endif

// Between NCHW or NHWC and blocks of four channels. An item is one texel of a block.

typedef struct { long source_start, target_start, texels, pixels, channels, blocks; } Plan;

// Items go in the order of the side that is not blocked, so that both sides move in whole runs.
#ifdef NCHW
#define INNER pixel
#define INNER_COUNT plan.pixels
#define MIDDLE block
#define MIDDLE_COUNT plan.blocks
#define PLAIN(c) ((n * plan.channels + 4 * block + c) * plan.pixels + pixel)
#else
#define INNER block
#define INNER_COUNT plan.blocks
#define MIDDLE pixel
#define MIDDLE_COUNT plan.pixels
#define PLAIN(c) ((n * plan.pixels + pixel) * plan.channels + 4 * block + c)
#endif
#define TEXEL ((n * plan.blocks + block) * plan.pixels + pixel)
#define HAS(c) (4 * block + c < plan.channels)

#define EACH_TEXEL(body)                                                                \
    global const T *restrict from = (global const T *)(source + plan.source_start);     \
    global T *restrict to = (global T *)(target + plan.target_start);                   \
    const INDEX first = get_global_id(0) * RUN, above = first / (INDEX)INNER_COUNT;     \
    long n = above / (INDEX)MIDDLE_COUNT, MIDDLE = above - n * MIDDLE_COUNT;            \
    long INNER = first - above * INNER_COUNT;                                           \
    for (long left = min((long)RUN, plan.texels - (long)first); left > 0; INNER = 0) {  \
        const long stop = min(INNER_COUNT, INNER + left);                               \
        for (left -= stop - INNER; INNER < stop; INNER++) body                          \
        if (++MIDDLE == MIDDLE_COUNT) MIDDLE = 0, n++;                                  \
    }

kernel void pack(global const uchar *source, global uchar *target, const Plan plan) {
    EACH_TEXEL({
        _Pragma("unroll") for (int c = 0; c < 4; c++) to[4 * TEXEL + c] = HAS(c) ? from[PLAIN(c)] : 0;
    })
}

kernel void unpack(global const uchar *source, global uchar *target, const Plan plan) {
    EACH_TEXEL({
        _Pragma("unroll") for (int c = 0; c < 4; c++) if (HAS(c)) to[PLAIN(c)] = from[4 * TEXEL + c];
    })
}

// Between NCHW or NHWC and blocks of four channels. Pixels go TILE at a time through all their blocks,
// so that both sides move in whole runs. SHARERS items share the pixels of one block of a tile.

typedef struct { long source_start, target_start, items, pixels, channels, blocks, tiles; } Plan;

#ifdef NCHW
#define PLAIN(c) ((n * plan.channels + 4 * block + c) * plan.pixels + pixel)
#else
#define PLAIN(c) ((n * plan.pixels + pixel) * plan.channels + 4 * block + c)
#endif
#define TEXEL ((n * plan.blocks + block) * plan.pixels + pixel)
#define HAS(c) (4 * block + c < plan.channels)

typedef struct __attribute__((aligned(ALIGNMENT))) { T channel[4]; } Texel;

#define EACH_TEXEL                                                                              \
    for (INDEX item = get_global_id(0) * RUN, k = 0; k < RUN && item < plan.items; k++, item++) \
        for (long block = item / SHARERS % (INDEX)plan.blocks,                                  \
                  tile = item / SHARERS / (INDEX)plan.blocks, n = (INDEX)tile / (INDEX)plan.tiles, \
                  first = (tile - n * plan.tiles) * TILE, stop = min(first + TILE, plan.pixels), \
                  pixel = first + item % SHARERS;                                               \
             pixel < stop; pixel += SHARERS)

kernel void pack(global const uchar *restrict source, global uchar *restrict target, const Plan plan) {
    global const T *from = (global const T *)(source + plan.source_start);
    global Texel *to = (global Texel *)(target + plan.target_start);
    EACH_TEXEL {
        Texel texel;
#pragma unroll
        for (int c = 0; c < 4; c++) texel.channel[c] = HAS(c) ? from[PLAIN(c)] : 0;
        to[TEXEL] = texel;
    }
}

kernel void unpack(global const uchar *restrict source, global uchar *restrict target, const Plan plan) {
    global const Texel *from = (global const Texel *)(source + plan.source_start);
    global T *to = (global T *)(target + plan.target_start);
    EACH_TEXEL {
        const Texel texel = from[TEXEL];
#pragma unroll
        for (int c = 0; c < 4; c++)
            if (HAS(c)) to[PLAIN(c)] = texel.channel[c];
    }
}

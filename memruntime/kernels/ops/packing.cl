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

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define T4 JOIN(T, 4)

#define EACH_TEXEL                                                                              \
    for (INDEX item = get_global_id(0) * RUN, k = 0; k < RUN && item < plan.items; k++, item++) \
        for (long block = item / SHARERS % (INDEX)plan.blocks,                                  \
                  tile = item / SHARERS / (INDEX)plan.blocks, n = (INDEX)tile / (INDEX)plan.tiles, \
                  first = (tile - n * plan.tiles) * TILE, stop = min(first + TILE, plan.pixels), \
                  pixel = first + item % SHARERS;                                               \
             pixel < stop; pixel += SHARERS)

kernel void pack(global const uchar *restrict source, global uchar *restrict target, const Plan plan) {
    global const T *from = (global const T *)(source + plan.source_start);
    global T *to = (global T *)(target + plan.target_start);
    EACH_TEXEL {
#define CHANNEL(c) (T)(HAS(c) ? from[PLAIN(c)] : 0)
#if VECTORS  // for a GPU. A CPU's compiler does better with the loop over pixels.
        ((global T4 *)to)[TEXEL] = (T4)(CHANNEL(0), CHANNEL(1), CHANNEL(2), CHANNEL(3));
#else
#pragma unroll
        for (int c = 0; c < 4; c++) to[4 * TEXEL + c] = CHANNEL(c);
#endif
    }
}

kernel void unpack(global const uchar *restrict source, global uchar *restrict target, const Plan plan) {
    global const T *from = (global const T *)(source + plan.source_start);
    global T *to = (global T *)(target + plan.target_start);
    EACH_TEXEL {
#if VECTORS
        const T4 texel = ((global const T4 *)from)[TEXEL];
        const T channels[4] = {texel.x, texel.y, texel.z, texel.w};
#else
        global const T *channels = from + 4 * TEXEL;
#endif
#pragma unroll
        for (int c = 0; c < 4; c++)
            if (HAS(c)) to[PLAIN(c)] = channels[c];
    }
}

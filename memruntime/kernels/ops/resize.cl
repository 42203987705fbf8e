// Bilinear resizing of a stack of photos into a dense buffer. An item is one pixel of the result.
// The source is a strided buffer of FROM, or else an image in which the photos lie one below another.

#pragma OPENCL FP_CONTRACT OFF  // so that both kinds of source give the same bits
#ifdef FROM_DOUBLE
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

typedef struct {
    long source_start, target_start, pixels;
    long photo_step, row_step, column_step, channel_step;  // in a buffer, counting FROM
    int width, height, columns, rows;                      // before and after
    int left, top;                                         // of the first photo in an image
    float scale_x, scale_y;
} Plan;

#ifdef FROM
#define SOURCE global const uchar *restrict
#ifdef FROM_HALF
#define LOAD(at) vload_half(at, (global const half *)(source + plan.source_start))
#else
#define LOAD(at) (float)((global const FROM *)(source + plan.source_start))[at]
#endif
#ifdef ONE
#define LEVEL(at) fmax(LOAD(at), -ONE)  // the lowest signed integer is -1 too. A `?:` crashes rusticl
#else
#define LEVEL(at) LOAD(at)
#define ONE 1.0f
#endif
#define CHANNEL(x, y, c) (c < CHANNELS ? LEVEL(n * plan.photo_step + (y) * plan.row_step + \
                                               (x) * plan.column_step + c * plan.channel_step) : 0)
#define TAP(x, y) (float4)(CHANNEL(x, y, 0), CHANNEL(x, y, 1), CHANNEL(x, y, 2), CHANNEL(x, y, 3))
#else
// The sampler's own filter would round its weights, and spread an infinity that has none.
#define SOURCE read_only image2d_t
#define TEXEL(x, y) read_imagef(source, (int2)(plan.left + (x), plan.top + (int)n * plan.height + (y)))
#ifdef ONE
#define TAP(x, y) (TEXEL(x, y) * ONE + 0x1.8p23f - 0x1.8p23f)  // the integer, so that a buffer agrees
#else
#define TAP TEXEL
#define ONE 1.0f
#endif
#endif

static inline float centre(int at, float scale, int length) {
    const float place = (at + 0.5f) * scale - 0.5f, last = length - 1;
    return place < 0 ? 0 : place > last ? last : place;
}

// A tap with no weight must not spread its NaN or infinity.
static inline float4 blend(float4 first, float4 second, float share) {
    return share > 0 ? first * (1 - share) + second * share : first;
}

kernel void resize(SOURCE source, global uchar *restrict target, const Plan plan) {
    const long first = get_global_id(0) * RUN, line = first / plan.columns;
    long n = line / plan.rows;
    int row = line - n * plan.rows, column = first - line * plan.columns;
    global float *restrict to = (global float *)(target + plan.target_start) + first * CHANNELS;
    for (int left = min((long)RUN, plan.pixels - first); left > 0; column = 0) {
        const float y = centre(row, plan.scale_y, plan.height);
        const int stop = min(plan.columns, column + left);
        for (left -= stop - column; column < stop; column++, to += CHANNELS) {
            const float x = centre(column, plan.scale_x, plan.width);
            const int x0 = x, x1 = x0 + (x0 + 1 < plan.width), y0 = y, y1 = y0 + (y0 + 1 < plan.height);
            const float4 upper = blend(TAP(x0, y0), TAP(x1, y0), x - x0);
            const float4 lower = blend(TAP(x0, y1), TAP(x1, y1), x - x0);
            const float4 value = blend(upper, lower, y - y0) * (1 / ONE);
            to[0] = value.x;
            if (CHANNELS > 1) to[1] = value.y;
            if (CHANNELS > 2) to[2] = value.z;
            if (CHANNELS > 3) to[3] = value.w;
        }
        if (++row == plan.rows) row = 0, n++;
    }
}

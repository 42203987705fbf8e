// Copies between two strided views. UNIT is the type that is moved, and all positions count it.
// Axis 0 is the target's fastest. Axis 1 is the source's fastest, where that is another one.

typedef struct {
    long source_start, target_start, count, tile0, tile1;
    long length[RANK], source_step[RANK], target_step[RANK];
} Plan;

#define ARGUMENTS global const UNIT *restrict source, global UNIT *restrict target, const Plan plan

// Adds the place that `rest` names among the axes from `first` on.
#define PLACE(first, rest, from, to)                                                    \
    _Pragma("unroll") for (int axis = first; axis < RANK; axis++) {                     \
        INDEX above = axis == RANK - 1 ? 0 : rest / (INDEX)plan.length[axis];           \
        long at = rest - above * (INDEX)plan.length[axis];                              \
        from += at * plan.source_step[axis];                                            \
        to += at * plan.target_step[axis];                                              \
        rest = above;                                                                   \
    }

// Finds tile number `id`: where it starts in both views, and its size.
#define TILE(id, size0, size1)                                                          \
    INDEX rest = id;                                                                    \
    const INDEX across = (plan.length[0] + size0 - 1) / size0;                          \
    const INDEX down = (plan.length[1] + size1 - 1) / size1;                            \
    const long first0 = (long)(rest % across) * size0;                                  \
    const long first1 = (long)(rest / across % down) * size1;                           \
    rest = rest / across / down;                                                        \
    const long from0 = plan.source_step[0], from1 = plan.source_step[1];                \
    const long to0 = plan.target_step[0], to1 = plan.target_step[1];                    \
    long from = plan.source_start + first0 * from0 + first1 * from1;                    \
    long to = plan.target_start + first0 * to0 + first1 * to1;                          \
    PLACE(2, rest, from, to)                                                            \
    const int count0 = min((long)size0, plan.length[0] - first0);                       \
    const int count1 = min((long)size1, plan.length[1] - first1);

#if defined(TILES)

#include "stream_line.cl"

// Short steps may be fixed at build time, which lets the compiler vectorise interleaved channels.
#ifndef FROM0
#define FROM0 from0
#endif
#ifndef FROM1
#define FROM1 from1
#endif
#ifndef TO0
#define TO0 to0
#endif
#ifndef TO1
#define TO1 to1
#endif
#ifndef COUNT0
#define COUNT0 count0
#endif

#ifdef ROW
// Turns 16 x 16 elements in registers: four rounds of parting even from odd are a transpose.
void turn(global const UNIT *in, long in_step, global UNIT *out, long out_step) {
    ROW rows[16], next[16];
#pragma unroll
    for (int i = 0; i < 16; i++) rows[i] = vload16(0, in + i * in_step);
#pragma unroll
    for (int round = 0; round < 4; round++) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            next[i] = (ROW)(rows[2 * i].even, rows[2 * i + 1].even);
            next[i + 8] = (ROW)(rows[2 * i].odd, rows[2 * i + 1].odd);
        }
#pragma unroll
        for (int i = 0; i < 16; i++) rows[i] = next[i];
    }
#pragma unroll
    for (int i = 0; i < 16; i++) vstore16(rows[i], 0, out + i * out_step);
}
#endif

// For CPUs: a work item copies a tile that fits the cache, in loops that the compiler vectorises.
kernel void copy(ARGUMENTS) {
    TILE(get_global_id(0), plan.tile0, plan.tile1)
    global const UNIT *in = source + from;
    global UNIT *out = target + to;
#ifdef ROW
    if (count0 >= 16 && count1 >= 16) {
        // The last squares step back to stay whole, and so copy some elements twice.
        for (int j = 0; j < count1; j += 16)
            for (int i = 0; i < count0; i += 16) {
                const int x = min(i, count0 - 16), y = min(j, count1 - 16);
                turn(in + x * from0 + y, from0, out + x + y * to1, to1);
            }
        return;
    }
#endif
    if (COUNT0 < 8) {
        for (long j = 0; j < count1; j++)
            for (long i = 0; i < COUNT0; i++) out[i * TO0 + j * TO1] = in[i * FROM0 + j * FROM1];
        return;
    }
    for (int j = 0; j < count1; j++) {
        global const UNIT *a = in + j * FROM1;
        global UNIT *b = out + j * TO1;
        if (TO0 == 1 && FROM0 == 1) {
            long i = 0;
#ifdef STREAM
            for (; i < count0 && (size_t)(b + i) % 64; i++) b[i] = a[i];
            for (; i + 64 / sizeof(UNIT) <= count0; i += 64 / sizeof(UNIT))
                stream_line((global uchar *)(b + i), (global const uchar *)(a + i));
#endif
            for (; i < count0; i++) b[i] = a[i];
        } else if (TO0 != 1 && sizeof(UNIT) > 1) {
            // Vectors would be stored by scattering, which takes up to three times as long.
#pragma clang loop vectorize(disable) unroll_count(8)
            for (long i = 0; i < count0; i++) b[i * TO0] = a[i * FROM0];
        } else {
            for (long i = 0; i < count0; i++) b[i * TO0] = a[i * FROM0];
        }
    }
}

#elif defined(SIDE)

// For GPUs, where the views run along different axes: a square tile turns in local memory, so that
// both the reads and the writes coalesce. The extra column avoids bank conflicts.
kernel void copy(ARGUMENTS) {
    local UNIT tile[SIDE][SIDE + 1];
    TILE(get_group_id(0), SIDE, SIDE)
    // With `int` here, the vectoriser of Intel's CPU runtime gets this kernel wrong.
    const long x = get_local_id(0) % 32, y = get_local_id(0) / 32;
#pragma unroll
    for (int i = 0; i < SIDE; i += GROUP / 32)
#pragma unroll
        for (int j = 0; j < SIDE; j += 32)
            if (i + y < count0 && j + x < count1)
                tile[i + y][j + x] = source[from + (i + y) * from0 + (j + x) * from1];
    barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll
    for (int j = 0; j < SIDE; j += GROUP / 32)
#pragma unroll
        for (int i = 0; i < SIDE; i += 32)
            if (i + x < count0 && j + y < count1)
                target[to + (i + x) * to0 + (j + y) * to1] = tile[i + x][j + y];
}

#else

// For GPUs: neighbours take neighbouring elements, and each has several reads in flight.
kernel void copy(ARGUMENTS) {
    const INDEX first = (INDEX)get_group_id(0) * (GROUP * EACH) + get_local_id(0);
    UNIT values[EACH];
    long places[EACH];
#pragma unroll
    for (int k = 0; k < EACH; k++) {
        INDEX rest = min((INDEX)(first + k * GROUP), (INDEX)(plan.count - 1));
        long from = plan.source_start, to = plan.target_start;
        PLACE(0, rest, from, to)
        values[k] = source[from];
        places[k] = to;
    }
#pragma unroll
    for (int k = 0; k < EACH; k++)
        if (first + k * GROUP < (INDEX)plan.count) target[places[k]] = values[k];
}

#endif

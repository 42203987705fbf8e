// Lays dense sources side by side in the rows of a target. All of a Plan's positions count bytes.

#define SOURCES 64
#define SLAB_SHIFT 56

typedef struct {
    long start, rows, pitch;  // of the target
    long band;                // rows that are taken together
    long count;
    long place[SOURCES];      // a source's slab in the top byte, and below that its offset
    uint end[SOURCES];        // the column after its last
} Plan;

#if SLABS == 4
#define EACH_SLAB(DO) DO(0) DO(1) DO(2) DO(3)
#else
#define EACH_SLAB(DO) DO(0) DO(1) DO(2) DO(3) DO(4) DO(5) DO(6) DO(7) \
                      DO(8) DO(9) DO(10) DO(11) DO(12) DO(13) DO(14) DO(15)
#endif
#define PARAMETER(n) global const uchar *slab##n,
#define ARGUMENTS global uchar *target, EACH_SLAB(PARAMETER) const Plan plan
#define CHOICE(n) slab == n ? slab##n :
#define FIND_SOURCE(pointer, i) {                                                       \
    const int slab = plan.place[i] >> SLAB_SHIFT;                                       \
    pointer = (EACH_SLAB(CHOICE) slab0) + (plan.place[i] & (((long)1 << SLAB_SHIFT) - 1)); \
}

#if defined(WIDTHS)

// For CPUs and rows of a few units. With the widths known, the compiler shuffles whole vectors.
kernel void gather_narrow(ARGUMENTS) {
    const int widths[COUNT] = {WIDTHS};
    const long first = get_global_id(0) * plan.band * TILES;
    const long rows = min(plan.band * TILES, plan.rows - first);
    global const UNIT *from[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        global const uchar *source;
        FIND_SOURCE(source, i)
        from[i] = (global const UNIT *)source + first * widths[i];
    }
    global UNIT *to = (global UNIT *)(target + plan.start) + first * PITCH;
    for (long row = 0; row < rows; row++) {
        UNIT values[PITCH];
        int column = 0;
#pragma unroll
        for (int i = 0; i < COUNT; i++)
#pragma unroll
            for (int k = 0; k < PITCH; k++)
                if (k < widths[i]) values[column++] = from[i][row * widths[i] + k];
#pragma unroll
        for (int k = 0; k < PITCH; k++) to[row * PITCH + k] = values[k];
    }
}

#elif defined(TILES)

#include "stream_line.cl"

#define DEFINE_BYTES(n) typedef struct { uchar bytes[n]; } Bytes##n;
DEFINE_BYTES(1) DEFINE_BYTES(2) DEFINE_BYTES(4) DEFINE_BYTES(8)
DEFINE_BYTES(16) DEFINE_BYTES(32) DEFINE_BYTES(64)
#define MOVE(n, at) *(global Bytes##n *)(to + (at)) = *(global const Bytes##n *)(from + (at));
#define EACH_ROW for (long row = 0; row < rows; row++, to += to_pitch, from += from_pitch)
// Two moves of n bytes, which may overlap, cover any length from n to 2n.
#define SHORT_ROWS(n)                                                                   \
    if (length == n) EACH_ROW { MOVE(n, 0) }                                            \
    else if (length < 2 * n) EACH_ROW { MOVE(n, 0) MOVE(n, length - n) }                \
    else

void copy_rows(global uchar *restrict to, long to_pitch, global const uchar *restrict from,
               long from_pitch, long rows, long length) {
    SHORT_ROWS(1) SHORT_ROWS(2) SHORT_ROWS(4) SHORT_ROWS(8) SHORT_ROWS(16) SHORT_ROWS(32)
    EACH_ROW {
#ifdef STREAM
        if ((size_t)to % 64 == 0 && length % 64 == 0) {
            for (long at = 0; at < length; at += 64) stream_line(to + at, from + at);
            continue;
        }
#endif
        for (long at = 0; at < length - 64; at += 64) MOVE(64, at)
        MOVE(64, length - 64)
    }
}

// For CPUs: a work item fills a few bands of rows, each of which stays in the cache meanwhile.
kernel void gather_tiles(ARGUMENTS) {
    const long across = ((long)plan.end[plan.count - 1] + COLUMNS - 1) / COLUMNS;
    const long left = get_global_id(0) % across * COLUMNS, right = left + COLUMNS;
    const long top = get_global_id(0) / across * plan.band * TILES;
    const long bottom = min(top + plan.band * TILES, plan.rows);
    for (long row = top; row < bottom; row += plan.band) {
        long begin = 0;
        for (int i = 0; i < plan.count && begin < right; begin = plan.end[i++]) {
            const long end = plan.end[i], column = max(begin, left);
            if (end <= left) continue;
            global const uchar *source;
            FIND_SOURCE(source, i)
            copy_rows(target + plan.start + row * plan.pitch + column, plan.pitch,
                      source + row * (end - begin) + column - begin, end - begin,
                      min(plan.band, bottom - row), min(end, right) - column);
        }
    }
}

#else

typedef union { VECTOR whole; UNIT lane[LANES]; } Vector;

// For GPUs: a work item writes LANES units as one vector, at the same place in each band of rows. So
// it looks for their sources only once, and has several reads in flight.
kernel void gather_vectors(ARGUMENTS) {
    global const UNIT *local sources[SOURCES];
    local uint edges[SOURCES + 1];
    const int count = plan.count;
    for (int i = get_local_id(0); i < count; i += get_local_size(0)) {
        global const uchar *source;
        FIND_SOURCE(source, i)
        sources[i] = (global const UNIT *)source;
        edges[i + 1] = plan.end[i] / sizeof(UNIT);
        if (!i) edges[0] = 0;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    const uint width = edges[count];
    const INDEX first = get_global_id(0) * LANES;
    INDEX row = first / width;
    uint column = first - row * width;
    if (row >= plan.band) return;
    const long pitch = plan.pitch / sizeof(UNIT);
    global UNIT *to = (global UNIT *)(target + plan.start) + row * pitch + column;

    int i = 0;
    for (int beyond = count; beyond - i > 1;) {
        const int middle = (i + beyond) / 2;
        if (edges[middle] <= column) i = middle;
        else beyond = middle;
    }
    uint begin = edges[i], end = edges[i + 1];
    global const UNIT *next = sources[i] + (long)row * (end - begin) + (column - begin);
    global const UNIT *from[LANES];
    uint steps[LANES];
#pragma unroll
    for (int k = 0; k < LANES; k++, column++) {
        if (k && column == end) {
            if (++i == count) i = 0, column = 0, row++;
            begin = column, end = edges[i + 1];
            next = sources[i] + (long)row * (end - begin);
        }
        from[k] = next++;
        steps[k] = end - begin;
    }

    long remaining = plan.rows * width - (long)first;
    const long band_units = plan.band * width, band_pitch = plan.band * pitch;
    if (remaining - (BANDS - 1) * band_units >= LANES) {
        Vector values[BANDS];
#pragma unroll
        for (int k = 0; k < LANES; k++) {
            const long step = plan.band * steps[k];
#pragma unroll
            for (int band = 0; band < BANDS; band++, from[k] += step) values[band].lane[k] = *from[k];
        }
#pragma unroll
        for (int band = 0; band < BANDS; band++, to += band_pitch)
            *(global VECTOR *)to = values[band].whole;
        return;
    }
    // The last band can be short of rows, and the last vector of all short of units.
    long down = 0;
    for (; remaining >= LANES; remaining -= band_units, down += plan.band, to += band_pitch) {
        Vector value;
#pragma unroll
        for (int k = 0; k < LANES; k++) value.lane[k] = from[k][down * steps[k]];
        *(global VECTOR *)to = value.whole;
    }
#pragma unroll
    for (int k = 0; k < LANES - 1; k++)
        if (k < remaining) to[k] = from[k][down * steps[k]];
}

#endif

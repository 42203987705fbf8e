// A large copy on a CPU.

#include "stream_line.cl"

typedef struct { long source_start, target_start, nbytes; } Plan;

kernel void stream(global const uchar *restrict source, global uchar *restrict target, const Plan plan) {
    const long first = (long)get_global_id(0) * RUN, count = min((long)RUN, plan.nbytes - first);
    global const uchar *in = source + plan.source_start + first;
    global uchar *out = target + plan.target_start + first;
    long i = 0;
    for (; i < count && (size_t)(out + i) % 64; i++) out[i] = in[i];
    for (; i + 64 <= count; i += 64) stream_line(out + i, in + i);
    for (; i < count; i++) out[i] = in[i];
}

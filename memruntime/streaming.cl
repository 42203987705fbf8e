// A large copy on a CPU. Stores that bypass the cache save reading each line before it is written.

typedef struct { long source_start, target_start, nbytes; } Plan;
typedef struct __attribute__((packed)) { uint16 line; } Unaligned;

#if defined(__has_builtin)
#if __has_builtin(__builtin_nontemporal_store)
#define STORE(value, place) __builtin_nontemporal_store(value, place)
#endif
#endif
#ifndef STORE
#define STORE(value, place) (*(place) = (value))
#endif

kernel void stream(global const uchar *restrict source, global uchar *restrict target, const Plan plan) {
    const long first = (long)get_global_id(0) * RUN, count = min((long)RUN, plan.nbytes - first);
    global const uchar *in = source + plan.source_start + first;
    global uchar *out = target + plan.target_start + first;
    long i = 0;
    for (; i < count && (size_t)(out + i) % 64; i++) out[i] = in[i];
    for (; i + 64 <= count; i += 64)
        STORE(((global const Unaligned *)(in + i))->line, (global uint16 *)(out + i));
    for (; i < count; i++) out[i] = in[i];
}

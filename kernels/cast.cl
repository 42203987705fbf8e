// target = source * scale + bias, four elements to an item. The factors repeat every three items.

#pragma OPENCL FP_CONTRACT OFF  // so that every device rounds as NumPy does
#if DOUBLE
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define REAL double
#else
#define REAL float
#endif

typedef struct { long source_start, target_start, count; REAL scale[12], bias[12]; } Plan;

#define JOIN_(a, b, c, d) a##b##c##d
#define JOIN(a, b, c, d) JOIN_(a, b, c, d)
#define REAL4 JOIN(REAL, 4, , )

// `n` is 4 for a vector, and empty for one element.
#if FROM_HALF
#define LOAD4(i, from) vload_half4(i, from)
#define LOAD(i, from) vload_half(i, from)
#else
#define LOAD4(i, from) vload4(i, from)
#define LOAD(i, from) from[i]
#endif

#if PLAIN && FROM_INTEGER && TO_INTEGER
#define APPLY(n, value, scale, bias) value
#elif PLAIN
#define APPLY(n, value, scale, bias) JOIN(convert_, REAL, n, )(value)
#else
#define APPLY(n, value, scale, bias) (JOIN(convert_, REAL, n, )(value) * scale + bias)
#endif

#if !TO_INTEGER
#define CONVERT(n, value) JOIN(convert_, TO, n, )(value)
#elif PLAIN && FROM_INTEGER
#define CONVERT(n, value) JOIN(convert_, TO, n, _sat)(value)
#else
#define CONVERT(n, value) JOIN(convert_, TO, n, _sat_rte)(value == value ? value : 0)
#endif

#if TO_HALF
#define STORE4(value, i, to) vstore_half4_rte(value, i, to)
#define STORE(value, i, to) vstore_half_rte(value, i, to)
#else
#define STORE4(value, i, to) vstore4(CONVERT(4, value), i, to)
#define STORE(value, i, to) to[i] = CONVERT(, value)
#endif

#define FACTORS(f, k) (REAL4)(plan.f[k], plan.f[k + 1], plan.f[k + 2], plan.f[k + 3])
#define OF_PHASE(f) (phase == 0 ? FACTORS(f, 0) : phase == 1 ? FACTORS(f, 4) : FACTORS(f, 8))

kernel void cast(global const uchar *source, global uchar *target, const Plan plan) {
    global const FROM *restrict from = (global const FROM *)(source + plan.source_start);
    global TO *restrict to = (global TO *)(target + plan.target_start);
    const long first = get_global_id(0) * RUN, whole = plan.count / 4;
    const long stop = min(first + RUN, whole);
    long i = first;
#if RUN % 3 == 0
    for (; i + 3 <= stop; i += 3) {
#pragma unroll
        for (int k = 0; k < 3; k++)
            STORE4(APPLY(4, LOAD4(i + k, from), FACTORS(scale, 4 * k), FACTORS(bias, 4 * k)), i + k, to);
    }
#endif
    for (; i < first + RUN && 4 * i < plan.count; i++) {
        const int phase = i % 3;
        const REAL4 scale = OF_PHASE(scale), bias = OF_PHASE(bias);
        if (i < whole) {
            STORE4(APPLY(4, LOAD4(i, from), scale, bias), i, to);
            continue;
        }
        const long at = 4 * i;
        STORE(APPLY(, LOAD(at, from), scale.x, bias.x), at, to);
        if (at + 1 < plan.count) STORE(APPLY(, LOAD(at + 1, from), scale.y, bias.y), at + 1, to);
        if (at + 2 < plan.count) STORE(APPLY(, LOAD(at + 2, from), scale.z, bias.z), at + 2, to);
    }
}

// target = source * scale + bias, LANES elements to an item. Plain C where it can be, since PoCL
// does not vectorise loops that call the built-in functions.

#pragma OPENCL FP_CONTRACT OFF  // so that every device rounds as NumPy does
#if DOUBLE
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define REAL double
#define NO_FRACTION 0x1p52
#else
#define REAL float
#define NO_FRACTION 0x1p23f
#endif

#define LANES 4
#define PERIOD 12  // after which both the lanes and 1 to 4 channels repeat

typedef uchar truth;  // any byte but 0 is true
#define ITEM(value) (FROM_BOOL ? (FROM)((value) != 0) : (value))
typedef ushort bfloat;  // the upper half of a float
typedef struct { long source_start, target_start, count; REAL scale[PERIOD], bias[PERIOD]; } Plan;

#define JOIN_(a, b, c) a##b##c
#define JOIN(a, b, c) JOIN_(a, b, c)

static inline REAL scaled(global const FROM *from, long at, REAL scale, REAL bias) {
#if FROM_HALF && RUN > 1
    const uint bits = ((global const ushort *)from)[at], exponent = bits & 0x7c00;
    const uint widened = ((bits & 0x7fff) << 13) + (exponent == 0x7c00 ? 224 << 23 : 112 << 23);
    const float size = exponent ? as_float(widened) : (int)(bits & 0x3ff) * 0x1p-24f;
    const REAL value = bits & 0x8000 ? -size : size;
#elif FROM_BFLOAT
    const REAL value = as_float((uint)from[at] << 16);
#elif FROM_HALF
    const REAL value = vload_half(at, from);
#else
    const REAL value = ITEM(from[at]);
#endif
    return PLAIN ? value : value * scale + bias;
}

static inline void cast_one(global const FROM *from, global TO *to, long at, REAL scale, REAL bias) {
#if PLAIN && FROM_INTEGER && TO_INTEGER
    to[at] = JOIN(convert_, TO, _sat)((FROM)ITEM(from[at]));
#else
    REAL value = scaled(from, at, scale, bias);
#if TO_HALF
    vstore_half_rte(value, at, to);
#elif TO_BFLOAT
    const float narrow = value;
    uint bits = as_uint(narrow);
#if DOUBLE  // rounding to float must not make a tie
    const REAL beyond = narrow < 0 ? narrow - value : value - narrow;
    if ((bits & 0xffff) == 0x8000) bits += (beyond > 0) - (beyond < 0);
#endif
    to[at] = value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to even
#elif TO_INTEGER
    const TO low = (TO)-1 < 0 ? (TO)((ulong)1 << (8 * sizeof(TO) - 1)) : 0, high = ~low;
    const REAL shift = value < 0 ? -NO_FRACTION : NO_FRACTION;
    if (value > -NO_FRACTION && value < NO_FRACTION) value = value + shift - shift;  // to even
    value = value > (REAL)low ? value : value == value ? (REAL)low : 0;
    if (sizeof(TO) < 4) to[at] = (int)(value < high ? value : high);  // a `?:` of chars crashes rusticl
    else to[at] = value >= (REAL)high ? high : (TO)value;
#else
    to[at] = value;
#endif
#endif
}

kernel void cast(global const uchar *restrict source, global uchar *restrict target, const Plan plan) {
    global const FROM *from = (global const FROM *)(source + plan.source_start);
    global TO *to = (global TO *)(target + plan.target_start);
    long at = get_global_id(0) * RUN * LANES;
#if RUN > 1
#define STRETCH (32 * PERIOD)
    REAL scale[STRETCH], bias[STRETCH];
    for (int i = 0; i < STRETCH; i += PERIOD)
        for (int k = 0; k < PERIOD; k++) scale[i + k] = plan.scale[k], bias[i + k] = plan.bias[k];
    for (const long stop = min(at + RUN * LANES, plan.count); at < stop; at += STRETCH) {
        const int count = stop - at < STRETCH ? stop - at : STRETCH;
        int i = 0;
#if TO_HALF
#define AT(k) scaled(from, at + i + k, scale[i + k], bias[i + k])
        for (; i + 8 <= count; i += 8)
            vstore_half8_rte((JOIN(REAL, 8, ))(AT(0), AT(1), AT(2), AT(3), AT(4), AT(5), AT(6), AT(7)),
                             0, to + at + i);
#endif
        for (; i < count; i++) cast_one(from, to, at + i, scale[i], bias[i]);
    }
#else
#define FACTOR(f, k) (phase == 0 ? plan.f[k] : phase == 1 ? plan.f[LANES + k] : plan.f[2 * LANES + k])
#define LANE(k) cast_one(from, to, at + k, FACTOR(scale, k), FACTOR(bias, k));
    const int phase = get_global_id(0) % 3;
    if (at + LANES <= plan.count) {
        LANE(0) LANE(1) LANE(2) LANE(3)
    } else {
        if (at < plan.count) LANE(0)
        if (at + 1 < plan.count) LANE(1)
        if (at + 2 < plan.count) LANE(2)
    }
#endif
}

// Copies 64 bytes to an aligned place. Bypassing the cache saves reading the line before it is written.

typedef struct __attribute__((packed)) { uint16 line; } Unaligned;

#if defined(__has_builtin)
#if __has_builtin(__builtin_nontemporal_store)
#define STORE(value, place) __builtin_nontemporal_store(value, place)
#endif
#endif
#ifndef STORE
#define STORE(value, place) (*(place) = (value))
#endif

static inline void stream_line(global uchar *to, global const uchar *from) {
    STORE(((global const Unaligned *)from)->line, (global uint16 *)to);
}

// Philox4x32-10.
#pragma once
#include "types.cuh"

// `upper` is the upper half of the counter.
INLINE uint4 philox(uint64 counter, uint64 seed, uint64 upper = 0) {
    uint4 x = make_uint4(counter, counter >> 32, upper, upper >> 32);
    uint32 low_key = seed, high_key = seed >> 32;
#pragma unroll
    for (int turn = 0; turn < 10; ++turn) {
        const uint64 first = uint64(x.x) * 0xD2511F53u, second = uint64(x.z) * 0xCD9E8D57u;
        x = make_uint4(uint32(second >> 32) ^ x.y ^ low_key, second, uint32(first >> 32) ^ x.w ^ high_key, first);
        low_key += 0x9E3779B9u, high_key += 0xBB67AE85u;
    }
    return x;
}

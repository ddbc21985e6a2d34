// On Hopper, some warps bring tiles to shared memory ahead of those that multiply them.
#pragma once
#include "barriers.cuh"
#include "tiles.cuh"

// The driver's description of an operand with four axes, and of the box that the copy engine takes from it.
struct alignas(64) TensorMap {
    uint64 opaque[16];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// What lies outside the operand reads as 0.
INLINE void fetch_box(uint32 to, Barrier filled, const TensorMap& map, const int (&corner)[4]) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
                 "l"(&map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]), "r"(filled.address)
                 : "memory");
}

// Tiles that pass through STAGES places. Each thread has its own copy, and counts the tiles that it is done with.
template <typename TILE, int STAGES> struct Pipe {
    static constexpr int BYTES = STAGES * TILE::BYTES;
    uint32 start, barriers, done = 0;

    INLINE uint32 stage() const { return done % STAGES; }
    INLINE TILE tile() const { return {start + stage() * TILE::BYTES}; }
    INLINE Barrier filled() const { return {barriers + stage() * 16}; }
    INLINE Barrier emptied() const { return {barriers + stage() * 16 + 8}; }

    INLINE void open(int reading_warps, int loaders = 1) const {
        for (uint32 at = barriers; at < barriers + STAGES * 16; at += 16)
            Barrier{at}.open(loaders), Barrier{at + 8}.open(reading_warps);
    }

    // By the loading threads. A new barrier counts the round before its first as ended, so an unused stage is free.
    INLINE void wait_for_room() const { emptied().wait(done / STAGES + 1); }

    // By each reading warp.
    INLINE TILE arrived() const { return filled().wait(done / STAGES), tile(); }
    INLINE void release() {
        if (lane_number() == 0) emptied().arrive();
        ++done;
    }
};

#endif

// A stream of chunks that the copy engine brings through a ring of stages in shared memory, from sm_90 on.
#pragma once
#include "async_copies.cuh"
#include "barriers.cuh"

constexpr int MOST_STAGES = 16;

// How many chunks may be on their way before the readers are ready, and after.
struct Pace {
    int64 early, late;
};

#if __CUDA_ARCH__ >= 900

// One thread fetches each chunk, and every reading warp waits for it and then releases it.
struct Ring {
    uint32 start, stage_bytes, stages, barriers;

    // By the whole block.
    INLINE Ring(uint32 start, uint32 stage_bytes, uint32 stages, int reading_warps)
        : start(start), stage_bytes(stage_bytes), stages(stages) {
        __shared__ uint64 pairs[2 * MOST_STAGES];
        barriers = shared_address(pairs);
        if (threadIdx.y == 0 && threadIdx.x < stages)
            filled(threadIdx.x).open(1), emptied(threadIdx.x).open(reading_warps);
        __syncthreads();
    }

    INLINE uint32 offset(uint32 chunk) const { return chunk % stages * stage_bytes; }
    INLINE void wait_for(uint32 chunk) const { filled(chunk).wait(chunk / stages); }
    INLINE void release(uint32 chunk) const {
        if (threadIdx.x % 32 == 0) emptied(chunk).arrive();
    }

    // Starts to copy a multiple of 16 bytes, once the stage is free. L2 evicts what IS_READ_ONCE first, so that it
    // pushes nothing else out.
    template <bool IS_READ_ONCE> INLINE void fetch(uint32 chunk, const void* from, uint32 bytes) const {
        if (chunk >= stages) emptied(chunk).wait(chunk / stages - 1);
        filled(chunk).arrive_with(bytes);
        uint64 policy;
        if constexpr (IS_READ_ONCE) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
        else asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
        asm volatile(
            "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
                "r"(start + offset(chunk)),
            "l"(from), "r"(bytes), "r"(filled(chunk).address), "l"(policy)
            : "memory");
    }

  private:
    INLINE Barrier filled(uint32 chunk) const { return {barriers + chunk % stages * 16}; }
    INLINE Barrier emptied(uint32 chunk) const { return {barriers + chunk % stages * 16 + 8}; }
};

// For a weight that starts to load while earlier kernels still run. Until a reader calls `hurry`, only a few chunks are
// on their way at a time, as more would hold up those kernels' own loads.
struct PacedRing : Ring {
    // By the whole block.
    INLINE PacedRing(uint32 start, uint32 stage_bytes, uint32 stages, int reading_warps)
        : Ring(start, stage_bytes, stages, reading_warps) {
        if (threadIdx.x == 0) are_ready().open(1);
        __syncthreads();
    }

    INLINE void hurry() const { are_ready().arrive(); }

    // Calls fetch_one(chunk) for each.
    template <typename F> INLINE void fetch_all(int chunks, const Pace& pace, F fetch_one) const {
        for (int chunk = 0, arrived = 0; chunk < chunks; ++chunk) {
            while (chunk - arrived >= (are_ready().has_ended(0) ? pace.late : pace.early)) wait_for(arrived++);
            fetch_one(chunk);
        }
    }

  private:
    static INLINE Barrier are_ready() {
        __shared__ uint64 barrier;
        return {shared_address(&barrier)};
    }
};

#endif

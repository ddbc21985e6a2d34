// Copies to shared memory that run while the thread goes on.
#pragma once
#include "types.cuh"

#ifndef X_HINT
#define X_HINT ".L2::128B"
#endif
INLINE uint32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Start to copy the first `count` of 16 aligned bytes to a shared address, and to write zeros for the others. Cards
// before sm_80 do it at once.
INLINE void copy_first_async(uint32 to, const void* from, int count) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global" X_HINT " [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(count) : "memory");
#else
    const uint4 all = count ? *static_cast<const uint4*>(from) : uint4{};
    const auto kept = [&](uint32 word, int at) { return word & ~__funnelshift_lc(0, ~0u, 8 * max(count - at, 0)); };
    *static_cast<uint4*>(__cvta_shared_to_generic(to)) = {kept(all.x, 0), kept(all.y, 4), kept(all.z, 8), kept(all.w, 12)};
#endif
}

INLINE void copy_async(uint32 to, const void* from, bool is_wanted) { copy_first_async(to, from, is_wanted ? 16 : 0); }

// This thread's copies since the last call become one group, which may be empty.
INLINE void end_group_of_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Wait until no more than this thread's last PENDING groups are running.
template <int PENDING> INLINE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

#if __CUDA_ARCH__ >= 900

// A barrier in shared memory that is used round after round. A round ends when all have arrived, and the bytes that
// they announced have too.
struct Barrier {
    uint32 address;

    INLINE void open(int arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(address), "r"(arrivals) : "memory");
    }
    INLINE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
    INLINE void wait(uint32 round) const {
        asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}" ::"r"(address), "r"(round % 2) : "memory");
    }
    INLINE bool has_ended(uint32 round) const {
        uint32 result;
        asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}" : "=r"(result) : "r"(address), "r"(round % 2) : "memory");
        return result;
    }
    // Arrive, and have the copy engine bring a multiple of 16 bytes.
    INLINE void copy(uint32 to, const void* from, uint32 bytes) const {
#ifdef X_EVICT
        uint64 policy;
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %3;"
                     "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%1], [%2], %3, [%0], %4;" ::"r"(address),
                     "r"(to), "l"(from), "r"(bytes), "l"(policy) : "memory");
        return;
#endif
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %3;"
                     "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];" ::"r"(address),
                     "r"(to), "l"(from), "r"(bytes) : "memory");
    }
};

#endif

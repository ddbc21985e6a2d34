// Waiting for the copy engine and for other warps, from sm_90 on.
#pragma once
#include "types.cuh"

#if __CUDA_ARCH__ >= 900

// A barrier in shared memory that is used round after round. A round ends when all have arrived, and the bytes that
// they announced have too.
struct Barrier {
    uint32 address;

    INLINE void open(int arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(address),
                     "r"(arrivals)
                     : "memory");
    }
    INLINE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
    INLINE void arrive_with(uint32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }
    // Once the copies that this thread has started itself are there.
    INLINE void arrive_after_copies() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
    }
    INLINE void wait(uint32 round) const {
        asm volatile(
            "{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}" ::"r"(
                address),
            "r"(round % 2)
            : "memory");
    }
    INLINE bool has_ended(uint32 round) const {
        uint32 result;
        asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                     : "=r"(result)
                     : "r"(address), "r"(round % 2)
                     : "memory");
        return result;
    }
};

#endif

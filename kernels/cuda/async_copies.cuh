// A thread's copies to shared memory, which run while it goes on.
#pragma once
#include "types.cuh"

INLINE uint32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Start to copy the first `count` of 16 aligned bytes to a shared address, and to write zeros for the others. Cards
// before sm_80 do it at once. With WHOLE_LINES, L2 fetches the 128 bytes around them, for a copy that will follow.
template <bool WHOLE_LINES = false> INLINE void copy_first_async(uint32 to, const void* from, int count) {
#if __CUDA_ARCH__ >= 800
    if constexpr (WHOLE_LINES)
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(count)
                     : "memory");
    else asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(count) : "memory");
#else
    const uint4 all = count ? *static_cast<const uint4*>(from) : uint4{};
    const auto kept = [&](uint32 word, int at) { return word & ~__funnelshift_lc(0, ~0u, 8 * max(count - at, 0)); };
    *static_cast<uint4*>(__cvta_shared_to_generic(to)) = {
        kept(all.x, 0), kept(all.y, 4), kept(all.z, 8), kept(all.w, 12)};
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

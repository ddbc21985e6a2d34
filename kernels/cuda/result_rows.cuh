// Writing sums that lie as the tensor cores leave them, 16 bytes for each lane.
#pragma once
#include "merges.cuh"
#include "packs.cuh"

// Lane c of each four gets word c of them all.
INLINE void transpose_among_four(uint32 (&words)[4]) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2)
#pragma unroll
        for (int low = 0; low < 4; ++low) {
            if (low & bit) continue;
            const bool is_upper = threadIdx.x & bit;
            const uint32 other = from_lane_xor(is_upper ? words[low] : words[low + bit], bit);
            words[low] = is_upper ? other : words[low], words[low + bit] = is_upper ? words[low + bit] : other;
        }
}

// By a whole warp: the first `columns` of each lane's upper or lower row, times a factor. Rows are aligned.
template <typename T, int N>
INLINE void write_row(T* row, int columns, const float32 (&sums)[N][4], int half, float32 factor) {
    row += threadIdx.x % 4 * 8, columns -= threadIdx.x % 4 * 8;
#pragma unroll
    for (int n = 0; n < N; n += 4) {
        Pack<T> pack;
#pragma unroll
        for (int i = 0; i < 4; ++i)
            pack.word[i] = half_pair<T>(sums[n + i][2 * half] * factor, sums[n + i][2 * half + 1] * factor);
        transpose_among_four(pack.word);
        if (8 * n < columns) store_aligned(row + 8 * n, pack);
    }
}

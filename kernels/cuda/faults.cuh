// Reporting a bad id or position.
#pragma once
#include "types.cuh"

// Host memory that the calling thread reads when it next waits. A trap here would ruin the context.
struct Fault {
    int64 op, value, low, high, is_unsigned;
};

template <typename T> INLINE bool in_range(T given, int64 low, int64 high, Fault* fault, int64 op) {
    // From 2**63 on, a uint64 has the bits of a negative number.
    constexpr bool IS_UNSIGNED = is_same<T, uint64>;
    const int64 value = given;
    if (value >= low && value <= high && !(IS_UNSIGNED && value < 0)) return true;
    *fault = {op, value, low, high, IS_UNSIGNED};
    return false;
}

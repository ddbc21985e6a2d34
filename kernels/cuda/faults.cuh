// Reporting a bad id or position.
#pragma once
#include "types.cuh"

// Host memory that the calling thread reads when it next waits. A trap here would ruin the context.
struct Fault {
    int64 op, value, low, high;
};

INLINE bool in_range(int64 value, int64 low, int64 high, Fault* fault, int64 op) {
    if (value >= low && value <= high) return true;
    *fault = {op, value, low, high};
    return false;
}

// Reductions of an (outer, dim, inner) source. Work item i walks the whole of dim for element i of the (outer, inner)
// result, so the order of a sum never depends on the device.

#define LINE(i) (src + src_start + i / inner * dim * inner + i % inner)
#define RUN 16

#if IS_FLOAT
kernel void xn_reduce_sum(long count, STORAGE(Element, dst), STORAGE(Element, src), long dim, long inner) {
    long i = get_global_id(0);
    if (i >= count) return;
    global const Element *line = LINE(i);
    // Pairwise without recursion: sums of equally many runs merge as the bits of the run's number carry.
    Value pending[64];
    int depth = 0;
    for (long run = 0; run * RUN < dim; run++) {
        Value total = 0;
        for (long j = run * RUN; j < min(dim, (run + 1) * RUN); j++) total += load(line + j * inner);
        for (long carry = run; carry & 1; carry >>= 1) total += pending[--depth];
        pending[depth++] = total;
    }
    Value total = 0;
    while (depth) total += pending[--depth];
    store(dst + dst_start + i, total);
}
#else
kernel void xn_reduce_sum(long count, STORAGE(ulong, dst), STORAGE(Element, src), long dim, long inner) {
    long i = get_global_id(0);
    if (i >= count) return;
    global const Element *line = LINE(i);
    ulong total = 0;
    for (long j = 0; j < dim; j++) total += load(line + j * inner);
    dst[dst_start + i] = total;
}
#endif

long find_extreme(global const Element *line, long dim, long inner, long kind) {
    long found = 0;
    Value best = load(line);
    for (long j = 1; j < dim; j++) {
        Value x = load(line + j * inner);
        if (beats(x, best, kind == XN_MAX)) best = x, found = j;
    }
    return found;
}

kernel void xn_reduce_extreme(long count, STORAGE(Element, dst), STORAGE(Element, src), long dim, long inner,
                              long kind) {
    long i = get_global_id(0);
    if (i < count) dst[dst_start + i] = LINE(i)[find_extreme(LINE(i), dim, inner, kind) * inner];
}

kernel void xn_arg_reduce(long count, STORAGE(long, dst), STORAGE(Element, src), long dim, long inner, long kind) {
    long i = get_global_id(0);
    if (i < count) dst[dst_start + i] = find_extreme(LINE(i), dim, inner, kind);
}

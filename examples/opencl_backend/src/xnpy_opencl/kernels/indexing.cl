// Moves between an (outer, dim, inner) buffer and one that is (outer, id_count, inner), as the ids are.
// In gather, work item i fetches element i. In scatter_set it walks all ids of line i of (outer, inner) in order: with
// a work item for each id, duplicates would race, and the same call must give the same bits.

long load_id(global const void *ids, long dtype, long position) {
    switch (dtype) {
    case XN_INT8: return ((global const char *)ids)[position];
    case XN_UINT8: return ((global const uchar *)ids)[position];
    case XN_INT32: return ((global const int *)ids)[position];
    case XN_UINT32: return ((global const uint *)ids)[position];
    default: return ((global const long *)ids)[position];
    }
}

// The position that the id of element i picks, or -1 once a bad id is reported.
long pick(long id, long i, long dim, long inner, long id_count, global long *fault, long op) {
    if (-dim <= id && id < dim) return (i / (id_count * inner) * dim + (id < 0 ? id + dim : id)) * inner + i % inner;
    // Only the work item that raises the flag fills in the record, so its fields belong together.
    if (atomic_xchg((global int *)fault, 1) == 0) {
        fault[1] = op;
        fault[2] = id;
        fault[3] = dim;
    }
    return -1;
}

kernel void xn_gather(long count, STORAGE(Element, dst), STORAGE(Element, src), STORAGE(void, ids), long id_dtype,
                      long dim, long inner, long id_count, STORAGE(long, fault), long op) {
    long i = get_global_id(0);
    if (i >= count) return;
    long from = pick(load_id(ids, id_dtype, ids_start + i), i, dim, inner, id_count, fault + fault_start, op);
    if (from >= 0) dst[dst_start + i] = src[src_start + from];
}

kernel void xn_scatter_set(long count, STORAGE(Element, dst), STORAGE(Element, src), STORAGE(void, ids), long id_dtype,
                           long dim, long inner, long id_count, STORAGE(long, fault), long op) {
    long line = get_global_id(0);
    if (line >= count) return;
    for (long j = 0; j < id_count; j++) {
        long i = (line / inner * id_count + j) * inner + line % inner;
        long to = pick(load_id(ids, id_dtype, ids_start + i), i, dim, inner, id_count, fault + fault_start, op);
        if (to >= 0) dst[dst_start + to] = src[src_start + i];
    }
}

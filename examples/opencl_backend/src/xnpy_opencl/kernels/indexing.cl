// gather and scatter_set. Work item i owns entry i of the (outer, id_count, inner) ids, and moves one element between
// that position and the one that its id picks in the (outer, dim, inner) buffer.

long load_id(global const void *ids, long dtype, long position) {
    switch (dtype) {
    case XN_UINT8: return ((global const uchar *)ids)[position];
    case XN_INT32: return ((global const int *)ids)[position];
    case XN_UINT32: return ((global const uint *)ids)[position];
    default: return ((global const long *)ids)[position];
    }
}

kernel void xn_move_by_id(long count, STORAGE(Element, dst), STORAGE(Element, src), STORAGE(void, ids),
                          STORAGE(long, fault), long id_dtype, long scatters, long dim, long inner, long id_count) {
    long i = get_global_id(0);
    if (i >= count) return;
    long id = load_id(ids, id_dtype, ids_start + i);
    if (id < -dim || id >= dim) {
        // Only the work item that raises the flag fills in the record, so its fields belong together.
        fault += fault_start;
        if (atomic_xchg((global int *)fault, 1) == 0) {
            fault[1] = scatters;
            fault[2] = id;
            fault[3] = dim;
        }
        return;
    }
    long picked = (i / (id_count * inner) * dim + (id < 0 ? id + dim : id)) * inner + i % inner;
    dst[dst_start + (scatters ? picked : i)] = src[src_start + (scatters ? i : picked)];
}

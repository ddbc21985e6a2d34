// The batched product. Work item i computes element i of the (batch, m, n) result as one dot product.

#if IS_FLOAT
kernel void xn_gemm(long count, STORAGE(Element, dst), STORAGE(Element, lhs), STORAGE(Element, rhs),
                    Layout dst_layout, Layout lhs_layout, Layout rhs_layout) {
    long i = get_global_id(0), m = dst_layout.shape[1], n = dst_layout.shape[2], k = lhs_layout.shape[2];
    if (i >= count) return;
    global const Element *row = AT(lhs, i / n * k), *column = AT(rhs, i / (m * n) * k * n + i % n);
    Value total = 0;
    long term = 0;
#if DTYPE == XN_FLOAT32
    // A linear layer's row and column both lie dense. With 16 sums side by side, no addition waits for the last one.
    if (lhs_layout.strides[2] == 1 && rhs_layout.strides[1] == 1) {
        float16 sums = 0;
        for (; term + 16 <= k; term += 16) sums += vload16(0, row + term) * vload16(0, column + term);
        float4 four = sums.lo.lo + sums.lo.hi + sums.hi.lo + sums.hi.hi;
        total = four.x + four.y + four.z + four.w;
    }
#endif
    for (; term < k; term++)
        total += load(row + term * lhs_layout.strides[2]) * load(column + term * rhs_layout.strides[1]);
    store(AT(dst, i), total);
}
#endif

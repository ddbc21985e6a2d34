// The batched product. Work item i computes element i of the (batch, m, n) result as one dot product.

#if IS_FLOAT
kernel void xn_gemm(long count, STORAGE(Element, dst), STORAGE(Element, lhs), STORAGE(Element, rhs),
                    Layout dst_layout, Layout lhs_layout, Layout rhs_layout) {
    long i = get_global_id(0), m = dst_layout.shape[1], n = dst_layout.shape[2], k = lhs_layout.shape[2];
    if (i >= count) return;
    global const Element *row = AT(lhs, i / n * k), *column = AT(rhs, i / (m * n) * k * n + i % n);
    Value total = 0;
    for (long term = 0; term < k; term++)
        total += load(row + term * lhs_layout.strides[2]) * load(column + term * rhs_layout.strides[1]);
    store(AT(dst, i), total);
}
#endif

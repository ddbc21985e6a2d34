// Elementwise ops. Work item i computes element i of dst, counted in row-major order of the layouts' one shape.
// The host reads which kinds exist from the `case` labels, and refuses any other, so none runs past its switch.

Value combine(long kind, Value a, Value b) {
    switch (kind) {
#if IS_FLOAT
    case XN_ADD: return a + b;
    case XN_SUB: return a - b;
    case XN_MUL: return a * b;
    case XN_DIV: return a / b;
#else
    // Only unsigned arithmetic is defined to wrap.
    case XN_ADD: return (ulong)a + b;
    case XN_SUB: return (ulong)a - b;
    case XN_MUL: return (ulong)a * b;
    case XN_DIV: return b == 0 ? 0 : b == -1 ? (long)-(ulong)a : a / b;
#endif
    case XN_MAXIMUM: return beats(b, a, true) ? b : a;
    case XN_MINIMUM: return beats(b, a, false) ? b : a;
    }
    return 0;
}

kernel void xn_broadcast_binary(long count, STORAGE(Element, dst), STORAGE(Element, lhs), STORAGE(Element, rhs),
                                Layout dst_layout, Layout lhs_layout, Layout rhs_layout, long kind) {
    long i = get_global_id(0);
    if (i < count) store(AT(dst, i), combine(kind, load(AT(lhs, i)), load(AT(rhs, i))));
}

bool holds(long kind, Value a, Value b) {
    switch (kind) {
    case XN_EQ: return a == b;
    case XN_NE: return a != b;
    case XN_LT: return a < b;
    case XN_LE: return a <= b;
    case XN_GT: return a > b;
    case XN_GE: return a >= b;
    }
    return false;
}

kernel void xn_compare(long count, STORAGE(uchar, dst), STORAGE(Element, lhs), STORAGE(Element, rhs),
                       Layout dst_layout, Layout lhs_layout, Layout rhs_layout, long kind) {
    long i = get_global_id(0);
    if (i < count) *AT(dst, i) = holds(kind, load(AT(lhs, i)), load(AT(rhs, i)));
}

kernel void xn_where(long count, STORAGE(Element, dst), STORAGE(uchar, condition), STORAGE(Element, on_true),
                     STORAGE(Element, on_false), Layout dst_layout, Layout condition_layout, Layout on_true_layout,
                     Layout on_false_layout) {
    long i = get_global_id(0);
    if (i < count) *AT(dst, i) = *AT(condition, i) ? *AT(on_true, i) : *AT(on_false, i);
}

kernel void xn_copy_strided(long count, STORAGE(Element, dst), STORAGE(Element, src), Layout dst_layout,
                            Layout src_layout) {
    long i = get_global_id(0);
    if (i < count) *AT(dst, i) = *AT(src, i);
}

#if IS_FLOAT
Value apply(long kind, Value x, Value exponent) {
    switch (kind) {
    case XN_COS: return cos(x);
    case XN_SIN: return sin(x);
    case XN_SQRT: return sqrt(x);
    case XN_EXP: return exp(x);
    case XN_LOG: return log(x);
    case XN_ERF: return erf(x);
    // PoCL's tanh stops one step short of 1, and the default gelu_tanh multiplies that gap by x.
    case XN_TANH: return fabs(x) > 20 ? sign(x) : tanh(x);
    case XN_FLOOR: return floor(x);
    case XN_POW: return pow(x, exponent);
    }
    return 0;
}

kernel void xn_unary(long count, STORAGE(Element, dst), STORAGE(Element, src), long kind, Value exponent) {
    long i = get_global_id(0);
    if (i < count) store(dst + dst_start + i, apply(kind, load(src + src_start + i), exponent));
}
#endif

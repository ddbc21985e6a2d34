// Casts from DTYPE to a dtype that is chosen at run time. Work item i converts element i.

// x as a float whose last bit is set if any were lost. Rounding that to fewer bits is as good as rounding x once.
float round_to_odd(Value x) {
#if DTYPE == XN_FLOAT64
    float nearest = x;
    return as_float((as_uint(nearest) - (fabs((double)nearest) > fabs(x))) | (nearest != x));
#elif IS_FLOAT
    return x;
#else
    ulong magnitude = x < 0 ? -(ulong)x : x;
    int lost = max(0, 64 - FLT_MANT_DIG - (int)clz(magnitude));
    float odd = (magnitude >> lost | (magnitude >> lost << lost != magnitude)) << lost;
    return x < 0 ? -odd : odd;
#endif
}

// A finite value saturates, and infinity, which this type lacks, becomes NaN.
uchar to_float8_e4m3fn(float x) {
    if (!isfinite(x)) return 0x7F;
    float magnitude = fmin(fabs(x), 448.0f);
    // Each exponent has 8 steps, and subnormals share those of the lowest.
    int exponent = ilogb(fmax(magnitude, 0x1p-6f));
    return (as_uint(x) >> 24 & 0x80) | (8 * (exponent + 6) + (int)rint(ldexp(magnitude, 3 - exponent)));
}

// Floats saturate. Integers pass through, and wrap when they are stored.
long to_integer(Value x, long low, long high) {
#if IS_FLOAT
    return isnan(x) ? 0 : x <= (Value)low ? low : x >= (Value)high ? high : (long)x;
#else
    return x;
#endif
}

kernel void xn_to_dtype(long count, STORAGE(void, dst), STORAGE(Element, src), long dst_dtype) {
    long i = get_global_id(0), to = dst_start + i;
    if (i >= count) return;
    Value x = load(src + src_start + i);
    switch (dst_dtype) {
    case XN_BOOL: ((global uchar *)dst)[to] = x != 0; break;
    case XN_INT8: ((global char *)dst)[to] = to_integer(x, CHAR_MIN, CHAR_MAX); break;
    case XN_UINT8: ((global uchar *)dst)[to] = to_integer(x, 0, UCHAR_MAX); break;
    case XN_INT32: ((global int *)dst)[to] = to_integer(x, INT_MIN, INT_MAX); break;
    case XN_UINT32: ((global uint *)dst)[to] = to_integer(x, 0, UINT_MAX); break;
    case XN_INT64: ((global long *)dst)[to] = to_integer(x, LONG_MIN, LONG_MAX); break;
    case XN_FLOAT8_E4M3FN: ((global uchar *)dst)[to] = to_float8_e4m3fn(round_to_odd(x)); break;
    case XN_FLOAT16: vstore_half_rte(round_to_odd(x), to, (global half *)dst); break;
    case XN_BFLOAT16: ((global ushort *)dst)[to] = to_bfloat16(round_to_odd(x)); break;
    case XN_FLOAT32: ((global float *)dst)[to] = x; break;
#ifdef cl_khr_fp64
    case XN_FLOAT64: ((global double *)dst)[to] = x; break;
#endif
    }
}

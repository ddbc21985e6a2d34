// What all kernels share. The files are joined and built once for each DTYPE; the host defines the XN_ codes.
// Every kernel runs on a 1-D range that is rounded up to whole groups, so work items from `count` on do nothing.

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

// An Element is what memory holds, and a Value is what arithmetic runs in.
#if DTYPE == XN_BOOL || DTYPE == XN_UINT8 || DTYPE == XN_FLOAT8_E4M3FN
typedef uchar Element;
#elif DTYPE == XN_INT8
typedef char Element;
#elif DTYPE == XN_INT32
typedef int Element;
#elif DTYPE == XN_UINT32
typedef uint Element;
#elif DTYPE == XN_INT64
typedef long Element;
#elif DTYPE == XN_FLOAT16 || DTYPE == XN_BFLOAT16
typedef ushort Element;
#elif DTYPE == XN_FLOAT32
typedef float Element;
#elif DTYPE == XN_FLOAT64
typedef double Element;
#endif

#if DTYPE == XN_FLOAT64
typedef double Value;
#elif IS_FLOAT
typedef float Value;
#else
typedef long Value;
#endif

// A storage arrives as its buffer and the position of its first element there.
#define STORAGE(type, name) global type *name, long name##_start

typedef struct {
    long rank, offset, shape[MAX_RANK], strides[MAX_RANK];
} Layout;

// The position of the layout's element number `index`, counted in row-major order.
long locate(const Layout *layout, long index) {
    long position = layout->offset;
    for (long axis = layout->rank - 1; axis > 0; axis--) {
        position += index % layout->shape[axis] * layout->strides[axis];
        index /= layout->shape[axis];
    }
    return position + index * layout->strides[0];
}

#define AT(name, index) (name + name##_start + locate(&name##_layout, index))

ushort to_bfloat16(float x) {
    uint bits = as_uint(x);
    // Rounding a NaN could carry into its sign, or leave an infinity.
    return isnan(x) ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// vload_half and vstore_half need no extension, unlike arithmetic on halves.
Value load(global const Element *from) {
#if DTYPE == XN_FLOAT16
    return vload_half(0, (global const half *)from);
#elif DTYPE == XN_BFLOAT16
    return as_float((uint)*from << 16);
#elif DTYPE == XN_FLOAT8_E4M3FN
    int code = *from & 0x7F;
    float magnitude = code == 0x7F ? NAN : code < 8 ? code / 512.0f : ldexp(8.0f + code % 8, code / 8 - 10);
    return *from & 0x80 ? -magnitude : magnitude;
#else
    return *from;
#endif
}

void store(global Element *to, Value x) {
#if DTYPE == XN_FLOAT16
    vstore_half_rte(x, 0, (global half *)to);
#elif DTYPE == XN_BFLOAT16
    *to = to_bfloat16(x);
#else
    *to = x;
#endif
}

// Whether x replaces the best so far in a max (or min). A NaN beats every number, and a tie beats nothing.
bool beats(Value x, Value best, bool is_max) {
#if IS_FLOAT
    if (isnan(x)) return !isnan(best);
#endif
    return is_max ? x > best : x < best;
}

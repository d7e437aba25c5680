// What every file of kernels starts with. Structures mirror those of the compute crate.

#define KERNEL extern "C" __global__ void
#define INLINE __device__ __forceinline__
#define EACH_OF_FOUR _Pragma("unroll") for (int i = 0; i < 4; i++)
#define INFINITE __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fc00000)

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;

struct __align__(16) Four {
    float at[4];
};

// A stack of matrices. `vector` says that every row is adjacent values from a 16-byte boundary.
struct View {
    float* data;
    i64 strides[3];
    int shape[3];
    int vector;

    INLINE float* row(int matrix, int index) const { return data + matrix * strides[0] + index * strides[1]; }
    INLINE float* line(u32 index) const { return row(index / shape[1], index % shape[1]); }
    INLINE u32 lines() const { return shape[0] * shape[1]; }

    // Past the end of the row there are zeros.
    INLINE Four load(const float* start, int column) const {
        if (vector && column + 4 <= shape[2]) return *(const Four*)(start + column);
        Four values;
        EACH_OF_FOUR values.at[i] = column + i < shape[2] ? start[(column + i) * strides[2]] : 0.0f;
        return values;
    }

    INLINE void store(float* start, int column, Four values) const {
        if (vector && column + 4 <= shape[2]) {
            *(Four*)(start + column) = values;
            return;
        }
        EACH_OF_FOUR if (column + i < shape[2]) start[(column + i) * strides[2]] = values.at[i];
    }
};

// Gives this thread four values of a row of `view`, or ends it.
#define TAKE_FOUR(view)                                             \
    const u32 line = blockIdx.x * blockDim.y + threadIdx.y;         \
    const int column = 4 * (blockIdx.y * blockDim.x + threadIdx.x); \
    if (line >= view.lines() || column >= view.shape[2]) return;    \
    const int matrix = line / view.shape[1], row = line % view.shape[1]

// Gives this warp a row of `view`, or ends it.
#define TAKE_ROW(view)                                      \
    const u32 line = blockIdx.x * blockDim.y + threadIdx.y; \
    if (line >= view.lines()) return;                       \
    const int lane = threadIdx.x, width = view.shape[2]

INLINE float warp_sum(float value) {
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
}

INLINE float warp_max(float value) {
    for (int step = 16; step; step /= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, step));
    return value;
}

INLINE u32 to_bf16_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + expf(fminf(60.0f, -x))); }

// An element type's values as a tiny float. The codec crate explains the arithmetic.
struct Grid {
    float min, max, first_binade;
    u32 mantissa_bits;

    INLINE float binade(float value) const {
        return fmaxf(__uint_as_float(__float_as_uint(value) & 0x7f800000), first_binade);
    }

    INLINE float snap(float value) const {
        value = fminf(fmaxf(value, min), max);
        const float power = binade(value), magic = (float)(3 << (22 - mantissa_bits));
        return fmaf(power, -magic, fmaf(power, magic, value));
    }
};

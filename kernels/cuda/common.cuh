// What every file of kernels starts with. Structures mirror those of the compute crate.

#define KERNEL extern "C" __global__ void
#define INLINE __device__ __forceinline__
#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)
#define EACH_OF_FOUR EACH(i, 4)
#define INFINITE __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fc00000)

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;

struct __align__(16) Four {
    float at[4];
};

INLINE u32 to_bf16_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE Four from_bf16_pairs(uint2 pairs) {
    const u32 high = 0xffff0000;
    return {__uint_as_float(pairs.x << 16), __uint_as_float(pairs.x & high), __uint_as_float(pairs.y << 16), __uint_as_float(pairs.y & high)};
}

INLINE uint2 to_bf16_pairs(Four four) { return {to_bf16_pair(four.at[0], four.at[1]), to_bf16_pair(four.at[2], four.at[3])}; }

// A stack of matrices. `vector` says that every row is adjacent values from a boundary of four.
// A `narrow` one holds BF16, so its rows must be read through these methods.
struct View {
    float* data;
    i64 strides[3];
    int shape[3];
    short vector, narrow;

    INLINE float* row(int matrix, int index) const {
        return (float*)((u8*)data + ((matrix * strides[0] + index * strides[1]) << (2 - narrow)));
    }
    INLINE float* line(u32 index) const { return row(index / shape[1], index % shape[1]); }
    INLINE u32 lines() const { return shape[0] * shape[1]; }

    INLINE float get(const float* start, int column) const {
        return narrow ? __uint_as_float((u32)((const u16*)start)[column * strides[2]] << 16) : start[column * strides[2]];
    }

    INLINE void set(float* start, int column, float value) const {
        if (narrow) ((u16*)start)[column * strides[2]] = to_bf16_pair(value, 0.0f);
        else start[column * strides[2]] = value;
    }

    // Past the end of the row there are zeros.
    INLINE Four load(const float* start, int column) const {
        if (vector && column + 4 <= shape[2]) {
            return narrow ? from_bf16_pairs(*(const uint2*)((const u16*)start + column)) : *(const Four*)(start + column);
        }
        Four values;
        EACH_OF_FOUR values.at[i] = column + i < shape[2] ? get(start, column + i) : 0.0f;
        return values;
    }

    // Several loads, of which the last has the highest column. Choosing their kind once lets them all be in flight.
    template <int COUNT, typename Start, typename Column>
    INLINE void load_all(Four* out, Start start, Column column) const {
        if (!vector || column(COUNT - 1) + 4 > shape[2]) {
            EACH(at, COUNT) out[at] = load(start(at), column(at));
        } else if (narrow) {
            EACH(at, COUNT) out[at] = from_bf16_pairs(*(const uint2*)((const u16*)start(at) + column(at)));
        } else {
            EACH(at, COUNT) out[at] = *(const Four*)(start(at) + column(at));
        }
    }

    INLINE void store(float* start, int column, Four values) const {
        if (!vector || column + 4 > shape[2]) {
            EACH_OF_FOUR if (column + i < shape[2]) set(start, column + i, values.at[i]);
        } else if (narrow) {
            *(uint2*)((u16*)start + column) = to_bf16_pairs(values);
        } else {
            *(Four*)(start + column) = values;
        }
    }
};

// A view into each sequence's cache. They differ in their place and in their first size alone.
struct Batch {
    View first;
    float* data[64];
    int lengths[64];

    INLINE View operator[](int sequence) const {
        View view = first;
        view.data = data[sequence], view.shape[0] = lengths[sequence];
        return view;
    }
};
#define BATCH const __grid_constant__ Batch

// The expert of each route, as seen by a run of `matrices` experts. Consecutive `per_token` routes read one row.
struct Routes {
    const u32* experts;
    int count, per_token;
    u32 first_expert, matrices;

    INLINE u32 matrix(int route) const { return __ldg(experts + route) - first_expert; }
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

// The largest value of a row and the first place where it stands.
INLINE float warp_argmax(const float* row, int width, int& place) {
    float top = -INFINITE;
    place = 0x7fffffff;
    for (int column = threadIdx.x; column < width; column += 32) {
        if (row[column] > top) top = row[column], place = column;
    }
    const float overall = warp_max(top);
    place = __reduce_min_sync(~0u, top == overall ? place : 0x7fffffff);
    if (place >= width) place = 0;
    return overall;
}

// sum += a · bᵀ, for 16 × 16 and 8 × 16 values in BF16.
INLINE void mma_bf16(Four& sum, const u32* a, u32 b_low, u32 b_high) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sum.at[0]), "+f"(sum.at[1]), "+f"(sum.at[2]), "+f"(sum.at[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

// Starts copying sixteen bytes to shared memory.
INLINE void copy_async(u32 to, const void* from) { asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from)); }

enum Scalar { F32, F16, BF16, E4M3, E8M0 };

// A tiny float's bits, moved into place, are its value under the bias of F32.
INLINE float from_e4m3(u32 code) { return __uint_as_float((int)(code << 24) >> 4 & 0x87f00000) * 0x1p120f; }

INLINE float read_scalar(u32 scalar, const u8* bytes, i64 index) {
    float value;
    switch (scalar) {
        case F32: return ((const float*)bytes)[index];
        case F16: asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(((const u16*)bytes)[index])); return value;
        case BF16: return __uint_as_float((u32)((const u16*)bytes)[index] << 16);
        case E4M3: return from_e4m3(bytes[index]);
        default: return __uint_as_float(max((u32)bytes[index] << 23, 0x00400000u));
    }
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

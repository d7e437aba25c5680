// Products with weights as a checkpoint stores them. CODE is their element type, and SCALAR that of their scales.
// Plain weights and spans have no scales apart, and SCALAR is their own type.

enum Code { PLAIN, SPANS, E2M1_CODES, E4M3_CODES, INT4_CODES, INT8_CODES };
constexpr int BITS = CODE == PLAIN ? 16 : CODE == E2M1_CODES || CODE == INT4_CODES ? 4 : 8;
// Rows of activations that share one reading of the weights.
constexpr int GROUP = 8;

// The rows of all matrices, end to end. `factors` holds the reciprocal of each row's divisor.
struct Stack {
    const u8 *codes, *scales;
    const float* factors;
    int outputs, inputs, block, blocks;

    INLINE float factor(i64 row) const { return CODE == PLAIN ? 1.0f : factors[row]; }

    static INLINE float element(u32 code) {
        if (CODE == E2M1_CODES) return __uint_as_float((int)(code << 28) >> 6 & 0x81c00000) * 0x1p126f;
        if (CODE == E4M3_CODES) return from_e4m3(code);
        return __uint_as_float(code & ((1 << BITS) - 1) | 0x4b000000) - (0x1p23f + (1 << (BITS - 1)));
    }

    // Without the row's factor. Past the end of the row there are zeros.
    INLINE Four four(i64 row, int column) const {
        Four weights;
        const i64 at = row * inputs + column;
        if (CODE == PLAIN || CODE == SPANS) {
            EACH_OF_FOUR weights.at[i] = CODE == SPANS ? read_span(SCALAR, codes, at + i) : column + i < inputs ? read_scalar(SCALAR, codes, at + i) : 0.0f;
            return weights;
        }
        const u32 packed = BITS == 4 ? ((const u16*)codes)[at / 4] : ((const u32*)codes)[at / 4];
        const float scale = read_scalar(SCALAR, scales, row * blocks + column / block);
        EACH_OF_FOUR weights.at[i] = element(packed >> i * BITS) * scale;
        return weights;
    }
};

// Decodes all rows, or those that `picks` names.
KERNEL expand(View out, Stack stack, const u32* picks, float multiplier) {
    TAKE_FOUR(out);
    const u32 source = picks ? picks[line] : line;
    Four weights = stack.four(source, column);
    EACH_OF_FOUR weights.at[i] = weights.at[i] * stack.factor(source) * multiplier;
    out.store(out.row(matrix, row), column, weights);
}

// Lists the routes that this block takes, and counts them. There is a block for each route, and that of every eighth
// route to an expert takes eight, so tokens need no sorting. With no experts, there is one for every eight rows.
INLINE int find_routes(const Routes& routes, int* list, u32& matrix) {
    const int lane = threadIdx.x, own = blockIdx.x;
    int count = 0;
    if (!routes.experts) {
        if (lane < GROUP) list[lane] = own * GROUP + lane;
        matrix = 0, count = routes.count - own * GROUP;
    } else {
        matrix = routes.matrix(own);
#pragma unroll 8
        for (int route = lane; route < own; route += 32) count += routes.matrix(route) == matrix;
        if (matrix >= routes.matrices || __reduce_add_sync(~0u, count) % GROUP) return 0;
        count = 0;
        for (int first = own; first < routes.count && count < GROUP; first += 128) {
            bool hits[4];
            EACH_OF_FOUR hits[i] = first + 32 * i + lane < routes.count && routes.matrix(first + 32 * i + lane) == matrix;
            EACH_OF_FOUR {
                const u32 all = __ballot_sync(~0u, hits[i]), slot = count + __popc(all & ((1u << lane) - 1));
                if (hits[i] && slot < GROUP) list[slot] = first + 32 * i + lane;
                count += __popc(all);
            }
        }
    }
    __syncwarp();
    return min(count, GROUP);
}

// In F32, for any shape. A warp takes one output.
KERNEL __launch_bounds__(256) multiply_rows(View out, View x, Stack stack, Routes routes) {
    __shared__ int lists[8][GROUP];
    u32 matrix;
    const int *list = lists[threadIdx.y], count = find_routes(routes, lists[threadIdx.y], matrix);
    for (int output = blockIdx.y * 8 + threadIdx.y; count && output < stack.outputs; output += gridDim.y * 8) {
        const i64 row = (i64)matrix * stack.outputs + output;
        const float* inputs[GROUP];
        EACH(at, GROUP) inputs[at] = x.row(0, list[min(at, count - 1)] / routes.per_token);
        float sums[GROUP] = {};
        for (int column = 4 * threadIdx.x; column < stack.inputs; column += 128) {
            const Four weights = stack.four(row, column);
            EACH(at, GROUP) if (at < count) {
                const Four values = x.load(inputs[at], column);
                EACH_OF_FOUR sums[at] = fmaf(weights.at[i], values.at[i], sums[at]);
            }
        }
        EACH(at, GROUP) if (at < count) {
            const float sum = warp_sum(sums[at]) * stack.factor(row);
            if (threadIdx.x == 0) out.set(out.row(0, list[at]), output, sum);
        }
    }
}

INLINE u32 fma_bf16(u32 a, u32 b, u32 c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// E2M1's bits in BF16's places are 2⁻¹²⁶ of its value. The scale makes up for most of that, and the sum for the rest.
constexpr float SCALE_LIFT = CODE == E2M1_CODES ? 0x1p100f : 1.0f, SUM_LIFT = CODE == E2M1_CODES ? 0x1p26f : 1.0f;

// The scale of sixteen bytes of codes. For 4-bit codes it is a pair of BF16, one for each half of them.
INLINE u32 read_scales(const u8* scales, int block) {
    if (BITS == 4 && IS_FINE && SCALAR == E4M3) {
        const u32 codes = __byte_perm(((const u16*)scales)[block / 2], 0, 0x4140), zero = 0x80008000;
        const u32 values = fma_bf16(codes << 4 & 0x07f007f0 | codes << 8 & zero, to_bf16_pair(0x1p120f, 0x1p120f), zero);
        return CODE == E2M1_CODES ? fma_bf16(values, to_bf16_pair(SCALE_LIFT, SCALE_LIFT), zero) : values;
    }
    const float first = read_scalar(SCALAR, scales, block), second = read_scalar(SCALAR, scales, block + IS_FINE);
    return BITS == 4 ? to_bf16_pair(SCALE_LIFT * first, SCALE_LIFT * second) : __float_as_uint(first);
}

// Eight of the weights in sixteen bytes, as pairs of BF16.
INLINE void unpack(const uint4& bytes, int eighth, u32 scales, u32* pairs) {
    const u32 words[4] = {bytes.x, bytes.y, bytes.z, bytes.w}, both = IS_FINE ? __byte_perm(scales, 0, eighth < 2 ? 0x1010 : 0x3232) : scales;
    const float scale = __uint_as_float(scales);
    EACH_OF_FOUR {
        if constexpr (CODE == PLAIN) {
            pairs[i] = words[i];
        } else if constexpr (BITS == 8) {
            const u32 two = words[2 * eighth + i / 2] >> i % 2 * 16;
            pairs[i] = to_bf16_pair(Stack::element(two) * scale, Stack::element(two >> 8) * scale);
        } else {
            // A byte's two codes, one in each half. A selector of 8 or more repeats a sign bit, which is zero.
            u32 two;
            asm("prmt.b32 %0, %1, %2, %3;" : "=r"(two) : "r"(words[eighth] & 0x0f0f0f0f), "r"(words[eighth] >> 4 & 0x0f0f0f0f), "r"(0x8480 + 0x101 * i));
            const u32 elements = CODE == E2M1_CODES ? two * 0x1040 & 0x81c081c0 : fma_bf16(two | 0x43004300, 0x3f803f80, 0xc308c308);
            pairs[i] = fma_bf16(elements, both, 0x80008000);
        }
    }
}

INLINE uint4 read_once(const uint4* from) {
    uint4 bytes;
    asm("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(bytes.x), "=r"(bytes.y), "=r"(bytes.z), "=r"(bytes.w) : "l"(from));
    return bytes;
}

// On the tensor cores, for BF16 activations and rows of whole 64 bytes. A warp takes 16 outputs, and warps along `y`
// divide the inputs. Inputs may meet the product in any order, so each thread decodes sixteen adjacent bytes.
INLINE void multiply(const View& out, const View& x, const Stack& stack, const Routes& routes, int block_shift) {
    constexpr int EIGHTHS = 16 / BITS, AHEAD = 2, SCALE_BYTES = SCALAR == F32 ? 4 : SCALAR <= BF16 ? 2 : 1;
    __shared__ int lists[8][GROUP];
    __shared__ Four parts[8][32];
    const int lane = threadIdx.x, warp = threadIdx.z * blockDim.y + threadIdx.y, steps = stack.inputs / (32 * EIGHTHS);
    u32 matrix;
    const int *list = lists[warp], count = find_routes(routes, lists[warp], matrix);
    if (!count) return;
    const uint4* inputs = (const uint4*)x.row(0, list[min(lane / 4, count - 1)] / routes.per_token);

    for (int tile = blockIdx.y * blockDim.z; 16 * tile < stack.outputs; tile += gridDim.y * blockDim.z) {
        const int output = (tile + threadIdx.z) * 16 + lane / 4;
        const uint4* codes[2];
        const u8* all_scales[2];
        float factors[2];
        EACH(half, 2) {
            const i64 row = (i64)matrix * stack.outputs + min(output + 8 * half, stack.outputs - 1);
            codes[half] = (const uint4*)stack.codes + row * steps * 4, all_scales[half] = stack.scales + row * stack.blocks * SCALE_BYTES;
            factors[half] = SUM_LIFT * stack.factor(row);
        }
        Four sums[2] = {};
        for (int first = threadIdx.y * AHEAD; first < steps; first += blockDim.y * AHEAD) {
            uint4 bytes[AHEAD][2];
            u32 scales[AHEAD][2] = {};
            EACH(step, AHEAD) EACH(half, 2) {
                const u32 piece = min(first + step, steps - 1) * 4 + lane % 4;
                bytes[step][half] = read_once(codes[half] + piece);
                if (CODE != PLAIN) scales[step][half] = read_scales(all_scales[half], IS_FINE ? 2 * piece : piece * 8 * EIGHTHS >> block_shift);
            }
            EACH(step, AHEAD) if (first + step < steps) EACH(eighth, EIGHTHS) {
                const uint4 b = __ldg(inputs + ((first + step) * 4 + lane % 4) * EIGHTHS + eighth);
                u32 pairs[2][4];
                EACH(half, 2) unpack(bytes[step][half], eighth, scales[step][half], pairs[half]);
                const u32 low[4] = {pairs[0][0], pairs[1][0], pairs[0][1], pairs[1][1]}, high[4] = {pairs[0][2], pairs[1][2], pairs[0][3], pairs[1][3]};
                mma_bf16(sums[0], low, b.x, b.y), mma_bf16(sums[1], high, b.z, b.w);
            }
        }
        EACH_OF_FOUR sums[0].at[i] += sums[1].at[i];
        if (blockDim.y > 1) {
            parts[warp][lane] = sums[0];
            __syncthreads();
            if (threadIdx.y == 0) for (int other = 1; other < blockDim.y; other++) EACH_OF_FOUR sums[0].at[i] += parts[warp + other][lane].at[i];
            __syncthreads();
        }
        EACH_OF_FOUR if (const int at = lane % 4 * 2 + i % 2; threadIdx.y == 0 && at < count && output + i / 2 * 8 < stack.outputs) {
            out.set(out.row(0, list[at]), output + i / 2 * 8, sums[0].at[i] * factors[i / 2]);
        }
    }
}

KERNEL __launch_bounds__(256, 4) multiply_tiles(View out, View x, Stack stack, Routes routes, int block_shift) {
    multiply(out, x, stack, {nullptr, routes.count, 1}, block_shift);
}

KERNEL __launch_bounds__(256, 4) multiply_experts(View out, View x, Stack stack, Routes routes, int block_shift) {
    multiply(out, x, stack, routes, block_shift);
}

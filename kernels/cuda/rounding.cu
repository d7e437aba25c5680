// Rounds a panel with error feedback. A thread takes one output, and BLOCK weights of it share a scale.

// Short blocks live in registers; long ones would not fit, and take too long to compile unrolled.
#if BLOCK <= 32
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED _Pragma("unroll 4")
#endif
#define EACH_INPUT(i) UNROLLED for (int i = 0; i < BLOCK; i++)

struct ScaleRule {
    u32 mantissa_bits;
    float min, max;
    int first, stride, count;

    INLINE float candidate(float fitting, int index) const {
        const int shift = 23 - mantissa_bits;
        const int code = (__float_as_uint(fminf(fmaxf(fitting, min), max)) >> shift) + first + index * stride;
        return fminf(fmaxf(__uint_as_float((u32)code << shift), min), max);
    }
};

// Goes from the block's last input to its first. `choose` gets each input's best value and returns the one to store.
template <typename Choose>
INLINE void replay(const float* factor, const float* inverse_pivots, const float* weights, float* carry, Choose choose) {
    UNROLLED for (int input = BLOCK - 1; input >= 0; input--) {
        const float error = weights[input] - choose(input, fmaf(carry[input], inverse_pivots[input], weights[input]));
        UNROLLED for (int to = 0; to <= input; to++) carry[to] = fmaf(factor[input * BLOCK + to], error, carry[to]);
    }
}

KERNEL round_panel(View factor, View divisors, View errors, View carry, View rounded, View scales, Grid grid, ScaleRule rule) {
    // The factor's columns for the current block, from its diagonal down.
    extern __shared__ Four shared[];
    __shared__ float inverse_pivots[BLOCK];
    float* strip = (float*)shared;
    const int matrix = blockIdx.y, output = blockIdx.x * blockDim.x + threadIdx.x, size = errors.shape[1];

    for (int start = size - BLOCK; start >= 0; start -= BLOCK) {
        __syncthreads();
        for (int at = threadIdx.x; at < (size - start) * BLOCK; at += blockDim.x) {
            strip[at] = factor.row(matrix, start + at / BLOCK)[start + at % BLOCK];
            if (at / BLOCK == at % BLOCK) inverse_pivots[at % BLOCK] = 1.0f / strip[at];
        }
        __syncthreads();
        if (output >= errors.shape[2]) continue;

        float weights[BLOCK], incoming[BLOCK], left[BLOCK];
        EACH_INPUT(i) weights[i] = errors.row(matrix, start + i)[output], incoming[i] = carry.row(matrix, start + i)[output];
#pragma unroll 8
        for (int later = BLOCK; later < size - start; later++) {
            const float error = errors.row(matrix, start + later)[output];
            EACH_INPUT(i) incoming[i] = fmaf(strip[later * BLOCK + i], error, incoming[i]);
        }

        float high = 0.0f, low = 0.0f;
        EACH_INPUT(i) left[i] = incoming[i];
        replay(strip, inverse_pivots, weights, left, [&](int, float ideal) {
            high = fmaxf(high, ideal), low = fminf(low, ideal);
            return ideal;
        });
        const float divisor = divisors.row(matrix, 0)[output], fitting = fmaxf(high / grid.max, low / grid.min) * divisor;

        // The last turn replays the best scale, and keeps what it gives.
        float best = rule.min, least = INFINITE;
#pragma unroll 1
        for (int index = 0; index <= rule.count; index++) {
            const bool last = index == rule.count;
            const float scale = last ? best : rule.candidate(fitting, index), step = scale / divisor, inverse = 1.0f / step;
            EACH_INPUT(i) left[i] = incoming[i];
            replay(strip, inverse_pivots, weights, left, [&](int input, float ideal) {
                const float value = __fmul_rn(grid.snap(ideal * inverse), step);
                if (last) rounded.row(matrix, start + input)[output] = value;
                return value;
            });
            float loss = 0.0f;
            EACH_INPUT(i) loss = fmaf(left[i], left[i], loss);
            if (loss < least) least = loss, best = scale;
        }
        scales.row(matrix, start / BLOCK)[output] = best;
        EACH_INPUT(i) {
            errors.row(matrix, start + i)[output] = weights[i] - rounded.row(matrix, start + i)[output];
            carry.row(matrix, start + i)[output] = left[i];
        }
    }
}

#define RUN 16
#define EACH_OF_RUN(i) _Pragma("unroll") for (int i = 0; i < RUN; i++)

// One sweep of coordinate descent. `moves` comes in as the gradient, and each input leaves its move there.
KERNEL refine_panel(View hessian, View divisors, View scales, View moves, View errors, View rounded, Grid grid) {
    extern __shared__ Four shared[];
    float* strip = (float*)shared;
    const int matrix = blockIdx.y, output = blockIdx.x * blockDim.x + threadIdx.x, size = errors.shape[1];

    for (int start = size - RUN; start >= 0; start -= RUN) {
        __syncthreads();
        for (int at = threadIdx.x; at < (size - start) * RUN; at += blockDim.x) {
            strip[at] = hessian.row(matrix, start + at / RUN)[start + at % RUN];
        }
        __syncthreads();
        if (output >= errors.shape[2]) continue;

        float slopes[RUN], values[RUN], left[RUN];
        EACH_OF_RUN(i) {
            slopes[i] = moves.row(matrix, start + i)[output];
            values[i] = rounded.row(matrix, start + i)[output], left[i] = errors.row(matrix, start + i)[output];
        }
#pragma unroll 8
        for (int later = RUN; later < size - start; later++) {
            const float move = moves.row(matrix, start + later)[output];
            EACH_OF_RUN(i) slopes[i] = fmaf(strip[later * RUN + i], move, slopes[i]);
        }
        const float step = scales.row(matrix, start / BLOCK)[output] / divisors.row(matrix, 0)[output], inverse = 1.0f / step;
        EACH_OF_RUN(back) {
            const int input = RUN - 1 - back;
            const float ideal = values[input] + __fdividef(slopes[input], strip[input * RUN + input]);
            const float value = __fmul_rn(grid.snap(ideal * inverse), step), move = values[input] - value;
            EACH_OF_RUN(i) if (i < input) slopes[i] = fmaf(strip[input * RUN + i], move, slopes[i]);
            moves.row(matrix, start + input)[output] = move;
            if (move == 0.0f) continue;
            rounded.row(matrix, start + input)[output] = value, errors.row(matrix, start + input)[output] = left[input] + move;
        }
    }
}

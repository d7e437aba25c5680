// Rounds a panel with error feedback. A thread takes one output, and BLOCK weights of it share a scale.

// Short blocks live in registers; long ones would not fit, and take too long to compile unrolled.
#if BLOCK <= 32
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED _Pragma("unroll 4")
#endif
#define EACH_INPUT(i) UNROLLED for (int i = 0; i < BLOCK; i++)

extern __shared__ Four shared[];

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

// Scales that are whole multiples of a unit. The codec crate explains the fields.
struct MultipleRule {
    float most, stride, above;
    int count, turns, has_offsets;

    // A scale and an offset.
    INLINE float2 candidate(Grid grid, float low, float high, float unit, int index, int turn) const {
        const float offset_unit = 8.0f * unit, sign = has_offsets ? 1.0f : 1.0f - 2.0f * turn;
        const float up = fmaxf(sign * high, sign * low), down = fminf(sign * high, sign * low);
        const float fitting = (has_offsets ? (up - down) / grid.max : fmaxf(up / grid.max, down / grid.min)) / unit;
        const float apart = fmaxf(rintf(fitting * stride), 1.0f), top = fminf(rintf(fitting) + above * apart, most);
        const float scale = fmaxf(top - index * apart, 0.0f) * unit;
        const float centred = (grid.max * scale - high - low) / (2.0f * offset_unit);
        const float multiple = fminf(fmaxf(rintf(centred + turn - (turns - 1) / 2.0f), 0.0f), most);
        return make_float2(sign * scale, has_offsets ? multiple * offset_unit : 0.0f);
    }
};

// The nearest of IQ4's levels. NaN gives the least.
INLINE float snap_uneven(float value) {
    const float levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    float nearest = levels[0];
#pragma unroll
    for (int code = 1; code < 16; code++) nearest = value > (levels[code - 1] + levels[code]) / 2.0f ? levels[code] : nearest;
    return nearest;
}

// Has all threads copy WIDTH columns of a square, from the diagonal at `start` down, to shared memory.
template <int WIDTH>
INLINE const float* load_strip(const View& square, int matrix, int start) {
    float* strip = (float*)shared;
    __syncthreads();
    for (int at = threadIdx.x; at < (square.shape[1] - start) * WIDTH; at += blockDim.x) {
        strip[at] = square.row(matrix, start + at / WIDTH)[start + at % WIDTH];
    }
    __syncthreads();
    return strip;
}

// Adds what the rows of `later` below the strip's own pass on to this output's `sums`.
template <int WIDTH>
INLINE void add_later(float* sums, const float* strip, const View& later, int matrix, int start, int output) {
#pragma unroll 8
    for (int row = WIDTH; row < later.shape[1] - start; row++) {
        const float value = later.row(matrix, start + row)[output];
#pragma unroll(WIDTH <= 32 ? WIDTH : 4)
        for (int i = 0; i < WIDTH; i++) sums[i] = fmaf(strip[row * WIDTH + i], value, sums[i]);
    }
}

// Goes from the block's last input to its first. `choose` gets each input's best value and returns the one to store.
template <typename Choose>
INLINE void replay(const float* factor, const float* inverse_pivots, const float* weights, float* carry, Choose choose) {
    UNROLLED for (int input = BLOCK - 1; input >= 0; input--) {
        const float error = weights[input] - choose(input, fmaf(carry[input], inverse_pivots[input], weights[input]));
        UNROLLED for (int to = 0; to <= input; to++) carry[to] = fmaf(factor[input * BLOCK + to], error, carry[to]);
    }
}

// One of the two rules has no candidates. Under `multiples`, `scales` comes in as each block's unit.
KERNEL round_panel(View factor, View divisors, View errors, View carry, View rounded, View scales, View offsets, Grid grid,
                   ScaleRule floats, MultipleRule multiples) {
    __shared__ float inverse_pivots[BLOCK];
    const int matrix = blockIdx.y, output = blockIdx.x * blockDim.x + threadIdx.x, size = errors.shape[1];

    for (int start = size - BLOCK; start >= 0; start -= BLOCK) {
        const float* strip = load_strip<BLOCK>(factor, matrix, start);
        for (int at = threadIdx.x; at < BLOCK; at += blockDim.x) inverse_pivots[at] = 1.0f / strip[at * BLOCK + at];
        __syncthreads();
        if (output >= errors.shape[2]) continue;

        float weights[BLOCK], incoming[BLOCK], left[BLOCK];
        EACH_INPUT(i) weights[i] = errors.row(matrix, start + i)[output], incoming[i] = carry.row(matrix, start + i)[output];
        add_later<BLOCK>(incoming, strip, errors, matrix, start, output);

        float high = 0.0f, low = 0.0f;
        EACH_INPUT(i) left[i] = incoming[i];
        replay(strip, inverse_pivots, weights, left, [&](int, float ideal) {
            high = fmaxf(high, ideal), low = fminf(low, ideal);
            return ideal;
        });
        const float divisor = divisors.row(matrix, 0)[output], fitting = fmaxf(high / grid.max, low / grid.min) * divisor;
        const float unit = multiples.count ? scales.row(matrix, start / BLOCK)[output] : 0.0f;

        // The last turn replays the best scale and offset, and keeps what they give.
        const int count = floats.count + multiples.count * multiples.turns;
        float2 best = make_float2(floats.min, 0.0f);
        float least = INFINITE;
#pragma unroll 1
        for (int index = 0; index <= count; index++) {
            // Else the compiler reads the factor once for all candidates, into more registers than there are.
            if (BLOCK == 32) asm volatile("" ::: "memory");
            const bool last = index == count;
            float2 frame = best;
            if (!last && floats.count) frame.x = floats.candidate(fitting, index);
            if (!last && multiples.count) {
                frame = multiples.candidate(grid, low, high, unit, index / multiples.turns, index % multiples.turns);
            }
            const float step = frame.x / divisor, inverse = 1.0f / step, shift = frame.y * inverse;
            EACH_INPUT(i) left[i] = incoming[i];
            replay(strip, inverse_pivots, weights, left, [&](int input, float ideal) {
                const float element = fmaf(ideal, inverse, shift);
                const float value = fmaf(UNEVEN ? snap_uneven(element) : grid.snap(element), step, -frame.y);
                if (last) rounded.row(matrix, start + input)[output] = value;
                return value;
            });
            float loss = 0.0f;
            EACH_INPUT(i) loss = fmaf(left[i], left[i], loss);
            if (loss < least) least = loss, best = frame;
        }
        scales.row(matrix, start / BLOCK)[output] = best.x, offsets.row(matrix, start / BLOCK)[output] = best.y;
        EACH_INPUT(i) {
            errors.row(matrix, start + i)[output] = weights[i] - rounded.row(matrix, start + i)[output];
            carry.row(matrix, start + i)[output] = left[i];
        }
    }
}

#define RUN 16
#define EACH_OF_RUN(i) _Pragma("unroll") for (int i = 0; i < RUN; i++)

// One sweep of coordinate descent. `moves` comes in as the gradient, and each input leaves its move there.
KERNEL refine_panel(View hessian, View divisors, View scales, View offsets, View moves, View errors, View rounded, Grid grid) {
    const int matrix = blockIdx.y, output = blockIdx.x * blockDim.x + threadIdx.x, size = errors.shape[1];

    for (int start = size - RUN; start >= 0; start -= RUN) {
        const float* strip = load_strip<RUN>(hessian, matrix, start);
        if (output >= errors.shape[2]) continue;

        float slopes[RUN], values[RUN], left[RUN];
        EACH_OF_RUN(i) {
            slopes[i] = moves.row(matrix, start + i)[output];
            values[i] = rounded.row(matrix, start + i)[output], left[i] = errors.row(matrix, start + i)[output];
        }
        add_later<RUN>(slopes, strip, moves, matrix, start, output);
        const float step = scales.row(matrix, start / BLOCK)[output] / divisors.row(matrix, 0)[output], inverse = 1.0f / step;
        const float offset = offsets.row(matrix, start / BLOCK)[output];
        EACH_OF_RUN(back) {
            const int input = RUN - 1 - back;
            const float ideal = values[input] + __fdividef(slopes[input], strip[input * RUN + input]);
            const float element = (ideal + offset) * inverse;
            const float value = fmaf(UNEVEN ? snap_uneven(element) : grid.snap(element), step, -offset);
            const float move = values[input] - value;
            EACH_OF_RUN(i) if (i < input) slopes[i] = fmaf(strip[input * RUN + i], move, slopes[i]);
            moves.row(matrix, start + input)[output] = move;
            if (move == 0.0f) continue;
            rounded.row(matrix, start + input)[output] = value, errors.row(matrix, start + input)[output] = left[input] + move;
        }
    }
}

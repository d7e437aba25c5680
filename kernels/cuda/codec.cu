// Stored numbers to floats and back.

struct Element {
    Grid grid;
    u32 bits, is_integer;

    INLINE float decode(u32 code) const {
        if (is_integer) return code + grid.min;
        const u32 sign = code >> (bits - 1), magnitude = code & ((1 << (bits - 1)) - 1);
        const u32 shifted = magnitude << (23 - grid.mantissa_bits);
        const float as_normal = __uint_as_float(shifted + __float_as_uint(grid.first_binade / 2));
        const float value = fminf(as_normal, fmaf(as_normal, 2.0f, -grid.first_binade));
        return sign ? -value : value;
    }

    INLINE u32 encode(float value) const {
        if (is_integer) return (u32)(grid.snap(value) - grid.min);
        const int shift = 23 - grid.mantissa_bits;
        const float magnitude = fminf(fabsf(value), grid.max), power = grid.binade(magnitude);
        const u32 steps = __float_as_uint(fmaf(power, (float)(1 << shift), magnitude)) & 0xff;
        const u32 binades = (__float_as_uint(power) - __float_as_uint(grid.first_binade)) >> shift;
        return binades + steps + ((value < 0.0f) << (bits - 1));
    }
};

// A run of weights within the uploaded bytes: spans of a type at `codes`, or with no `block` plain numbers at `scalars`.
struct Piece {
    i64 scalars, codes, first, count;
    Element element;
    u32 scalar, block;
    float divisor;
    u32 spans;
};

KERNEL decode(float* out, const u8* bytes, const Piece* pieces) {
    const Piece piece = pieces[blockIdx.x];
    const u8 *scalars = bytes + piece.scalars, *codes = bytes + piece.codes;
    for (i64 at = blockIdx.y * blockDim.x + threadIdx.x; at < piece.count; at += gridDim.y * blockDim.x) {
        if (piece.spans || !piece.block) {
            out[piece.first + at] = piece.spans ? read_span(piece.spans, codes, at) : read_scalar(piece.scalar, scalars, at);
            continue;
        }
        const u32 code = piece.element.bits == 8 ? codes[at] : codes[at / 2] >> (at % 2 * 4) & 15;
        const float step = read_scalar(piece.scalar, scalars, at / piece.block) / piece.divisor;
        out[piece.first + at] = piece.element.decode(code) * step;
    }
}

KERNEL pack(u8* out, View values, const float* scales, const float* divisors, Element element, int block) {
    TAKE_FOUR(values);
    const Four four = values.load(values.row(matrix, row), column);
    const i64 at = (i64)line * values.shape[2] + column;
    const float step = scales[at / block] / divisors[line];
    u32 codes = 0;
    EACH_OF_FOUR codes |= element.encode(four.at[i] / step) << (i * element.bits);
    if (element.bits == 8) ((u32*)out)[at / 4] = codes;
    else ((u16*)out)[at / 4] = codes;
}

// Four neighbouring threads hold one block of sixteen.
KERNEL round_activations(View x, const float* divisors, Grid elements, Grid scales) {
    TAKE_FOUR(x);
    Four four = x.load(x.row(matrix, row), column);
    const u32 quad = 15u << ((threadIdx.y * blockDim.x + threadIdx.x) & 28);
    float amax = 0.0f;
    EACH_OF_FOUR amax = fmaxf(amax, fabsf(four.at[i]));
    for (int step = 1; step < 4; step *= 2) amax = fmaxf(amax, __shfl_xor_sync(quad, amax, step));
    const float step = scales.snap(amax / elements.max * divisors[line]) / divisors[line];
    EACH_OF_FOUR four.at[i] = step > 0.0f ? elements.snap(four.at[i] / step) * step : 0.0f;
    x.store(x.row(matrix, row), column, four);
}

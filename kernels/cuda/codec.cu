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

enum SpanType { Q4_K = 12, Q6_K = 14, IQ4_NL = 20, IQ4_XS = 23 };

// Every span has an even size, so its halves are aligned.
INLINE float read_half(const u8* bytes) { return read_scalar(F16, bytes, 0); }

// Weight `at` of 32 whose codes name uneven levels. The levels are the bytes of two words, from the lowest up.
INLINE float uneven_level(const u8* codes, int at) {
    const int code = codes[at % 16] >> (at / 16 * 4) & 15;
    return (signed char)((code < 8 ? 0xf6eaddcfbfad9881ull : 0x7159453526190d01ull) >> (code % 8 * 8));
}

// One weight of rows as a GGUF file has them. The codec crate has the same, a block at a time.
INLINE float read_span(u32 type, const u8* bytes, i64 index) {
    if (type == IQ4_NL) return uneven_level(bytes + index / 32 * 18 + 2, index % 32) * read_half(bytes + index / 32 * 18);
    const u8* span = bytes + index / 256 * (type == Q4_K ? 144 : type == Q6_K ? 210 : 136);
    const int block = index % 256 / 32, at = index % 32;
    if (type == IQ4_XS) {
        const int multiple = (span[4 + block / 2] >> (block % 2 * 4) & 15) | (span[2 + block / 4] >> (block % 4 * 2) & 3) << 4;
        return uneven_level(span + 8 + 16 * block, at) * (read_half(span) * (multiple - 32));
    }
    if (type == Q6_K) {
        const int half = block / 4, quarter = block % 4;
        const int lower = span[64 * half + 32 * (quarter % 2) + at] >> (quarter / 2 * 4) & 15;
        const int upper = span[128 + 32 * half + at] >> (2 * quarter) & 3;
        return ((lower | upper << 4) - 32) * (read_half(span + 208) * (signed char)span[192 + index % 256 / 16]);
    }
    const auto multiple_of_unit = [&](int side) {
        const int first = span[4 + 4 * side + block % 4];
        return read_half(span + 2 * side) * (block < 4 ? first & 63 : (span[8 + block] >> (4 * side) & 15) | first >> 6 << 4);
    };
    return fmaf((float)(span[16 + block / 2 * 32 + at] >> (block % 2 * 4) & 15), multiple_of_unit(0), -multiple_of_unit(1));
}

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

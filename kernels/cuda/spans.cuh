// GGUF's types whose codes and scales lie together.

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


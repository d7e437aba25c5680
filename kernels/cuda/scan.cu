// The chunked scan. Decays are only ever multiplied, never divided, so any rate of forgetting is safe.

#define CHUNK 16
#define EACH_TOKEN(token) _Pragma("unroll") for (int token = 0; token < CHUNK; token++)

// `strength` has no data when values are written as they are.
struct Scan {
    View queries, keys, values, log_decay, strength;
    int length, chunks;

    INLINE int heads() const { return values.shape[1]; }
    INLINE int key_head(int head) const { return head / (heads() / keys.shape[1]); }
};

// Near one, `expf` errs to one side, which adds up over thousands of tokens.
INLINE float decay_of(float logarithm) {
    if (!EXACT) return __expf(logarithm);
    return logarithm > -0.25f ? 1.0f + expm1f(logarithm) : expf(logarithm);
}

// How the tokens of a chunk interact, as [token][earlier token].
struct Mixing {
    // How much a token's query sees of what was written.
    float read[CHUNK][CHUNK];
    // What a token writes, from the values less what the state held for their keys.
    float write[CHUNK][CHUNK];
};

// One block of 16 × 16 threads for each chunk and head.
KERNEL mix_chunks(Mixing* out, Scan scan) {
    __shared__ float queries[CHUNK][KEY_WIDTH], keys[CHUNK][KEY_WIDTH], decays[CHUNK][KEY_WIDTH];
    __shared__ float overlaps[CHUNK][CHUNK + 1];
    const int sequence = blockIdx.x / scan.chunks, position = blockIdx.x % scan.chunks * CHUNK, head = blockIdx.y;
    const int first = sequence * scan.length + position, count = min(CHUNK, scan.length - position);
    const int lane = threadIdx.x, own = threadIdx.y, key_head = scan.key_head(head);
    out += (i64)blockIdx.x * gridDim.y + head;

#pragma unroll
    for (int channel = lane; channel < KEY_WIDTH; channel += 16) {
        const bool present = own < count && channel < scan.keys.shape[2];
        queries[own][channel] = present ? scan.queries.row(first + own, key_head)[channel] : 0.0f;
        keys[own][channel] = present ? scan.keys.row(first + own, key_head)[channel] : 0.0f;
        decays[own][channel] = present ? decay_of(scan.log_decay.row(first + own, head)[channel * scan.log_decay.strides[2]]) : 1.0f;
    }
    __syncthreads();

    // Each half of a warp follows one key as it fades through the chunk.
    float faded[KEY_WIDTH / 16] = {}, by_query = 0.0f, by_key = 0.0f;
    for (int token = own & ~1; token < CHUNK; token++) {
        float query_sum = 0.0f, key_sum = 0.0f;
#pragma unroll
        for (int at = 0; at < KEY_WIDTH / 16; at++) {
            const float key = keys[token][at * 16 + lane];
            faded[at] = token == own ? key : faded[at] * decays[token][at * 16 + lane];
            query_sum = fmaf(faded[at], queries[token][at * 16 + lane], query_sum), key_sum = fmaf(faded[at], key, key_sum);
        }
        for (int step = 8; step; step /= 2) {
            query_sum += __shfl_xor_sync(~0u, query_sum, step), key_sum += __shfl_xor_sync(~0u, key_sum, step);
        }
        if (lane == token) by_query = query_sum, by_key = key_sum;
    }
    out->read[lane][own] = by_query, overlaps[lane][own] = by_key;
    __syncthreads();

    if (own > 0 || !scan.strength.data) return;
    float column[CHUNK];
    EACH_TOKEN(token) {
        float value = token == lane;
        EACH_TOKEN(earlier) if (earlier < token) value = fmaf(-overlaps[token][earlier], column[earlier], value);
        column[token] = token < count ? value * *scan.strength.row(first + token, head) : 0.0f;
        out->write[token][lane] = column[token];
    }
}

INLINE u32 to_tf32(float value) {
    u32 bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return bits;
}

INLINE void mma(Four& sum, const u32* a, const u32* b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sum.at[0]), "+f"(sum.at[1]), "+f"(sum.at[2]), "+f"(sum.at[3])
        : "r"(a[0]), "r"(a[2]), "r"(a[1]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// sum += a · bᵀ, for 16 × 8 tiles in the layout of an mma's result, and 8 × 8 values at `b`.
// A result can be the next left operand because both operands take the inner dimension in the same shuffled order.
INLINE void multiply(Four& sum, const Four& a, const float* b, int stride) {
    const float2 pair = *(const float2*)(b + threadIdx.x / 4 * stride + threadIdx.x % 4 * 2);
    const u32 b_high[2] = {to_tf32(pair.x), to_tf32(pair.y)};
    u32 a_high[4], a_low[4];
    EACH_OF_FOUR a_high[i] = to_tf32(a.at[i]), a_low[i] = to_tf32(a.at[i] - __uint_as_float(a_high[i]));
    if (!EXACT) return mma(sum, a_high, b_high);
    // Three products of halves have the accuracy of f32. The mma truncates its sums, so the long one is kept outside.
    const u32 b_low[2] = {to_tf32(pair.x - __uint_as_float(b_high[0])), to_tf32(pair.y - __uint_as_float(b_high[1]))};
    Four part = {};
    mma(part, a_low, b_high), mma(part, a_high, b_low), mma(part, a_high, b_high);
    EACH_OF_FOUR sum.at[i] += part.at[i];
}

// Chunks follow one another, so a block would otherwise wait on memory three times for each.
INLINE void prefetch_chunk(const Scan& scan, int first, int head, const Mixing* mixing) {
    const auto prefetch = [](const float* row, int width, int from, int step) {
        for (int column = 32 * from; column < width; column += 32 * step) asm volatile("prefetch.global.L2 [%0];" ::"l"(row + column));
    };
    const int token = first + threadIdx.x % CHUNK, from = threadIdx.y * 2 + threadIdx.x / CHUNK, step = 2 * blockDim.y;
    prefetch(scan.queries.row(token, scan.key_head(head)), scan.keys.shape[2], from, step);
    prefetch(scan.keys.row(token, scan.key_head(head)), scan.keys.shape[2], from, step);
    prefetch(scan.values.row(token, head), scan.values.shape[2], from, step);
    prefetch(scan.log_decay.row(token, head), scan.log_decay.shape[2], from, step);
    if (threadIdx.y == 0) prefetch((const float*)mixing, 2 * CHUNK * CHUNK, threadIdx.x, 32);
}

#define PROBE_STRIDE (KEY_WIDTH + 8)
#define FADED_STRIDE (CHUNK + 2)

// A block takes one head of one sequence through all chunks. A warp keeps the transposed state of 16 value columns.
KERNEL __launch_bounds__(256) run_chunks(View out, View states, const Mixing* mixings, Scan scan) {
    extern __shared__ Four shared[];
    // Queries, then keys, decayed from the chunk's start; keys decayed to its end, by channel; its whole decay.
    float *probes = (float*)shared, *faded = probes + 2 * CHUNK * PROBE_STRIDE, *totals = faded + KEY_WIDTH * FADED_STRIDE;
    Mixing* mixing = (Mixing*)(totals + KEY_WIDTH);
    const int sequence = blockIdx.x / scan.heads(), head = blockIdx.x % scan.heads(), key_head = scan.key_head(head);
    const int thread = threadIdx.y * 32 + threadIdx.x, threads = blockDim.y * 32;
    const int key_width = scan.keys.shape[2], value_width = scan.values.shape[2];
    const auto value_of = [&](int i) { return (blockIdx.y * blockDim.y + threadIdx.y) * 16 + threadIdx.x / 4 + i / 2 * 8; };
    const auto place_of = [&](int tile, int i) { return tile * 8 + threadIdx.x % 4 * 2 + i % 2; };
#define EACH_KEY_TILE _Pragma("unroll") for (int tile = 0; tile < KEY_WIDTH / 8; tile++)
#define EACH_HALF(half) _Pragma("unroll") for (int half = 0; half < 2; half++)
#define IN_STATE (place_of(tile, i) < key_width && value_of(i) < value_width)
#define IN_CHUNK (place_of(half, i) < count && value_of(i) < value_width)

    Four state[KEY_WIDTH / 8];
    EACH_KEY_TILE EACH_OF_FOUR state[tile].at[i] = IN_STATE ? states.row(blockIdx.x, place_of(tile, i))[value_of(i)] : 0.0f;

    for (int chunk = 0; chunk < scan.chunks; chunk++) {
        const int first = sequence * scan.length + chunk * CHUNK, count = min(CHUNK, scan.length - chunk * CHUNK);
        if (chunk + 3 < scan.chunks) prefetch_chunk(scan, first + 2 * CHUNK, head, mixings + (((i64)sequence * scan.chunks + chunk + 2) * scan.heads() + head));
        Four written[2], results[2] = {}, held[2] = {};
        EACH_HALF(half) EACH_OF_FOUR {
            written[half].at[i] = IN_CHUNK ? scan.values.row(first + place_of(half, i), head)[value_of(i)] : 0.0f;
        }
        __syncthreads();
        const Four* source = (const Four*)(mixings + ((i64)sequence * scan.chunks + chunk) * scan.heads() + head);
        for (int at = thread; at < (scan.strength.data ? 128 : 64); at += threads) ((Four*)mixing)[at] = source[at];
        for (int task = thread; task < 2 * KEY_WIDTH; task += threads) {
            const int channel = task % KEY_WIDTH, is_key = task / KEY_WIDTH, present = channel < key_width ? count : 0;
            const float* vector = (is_key ? scan.keys.row(first, key_head) : scan.queries.row(first, key_head)) + channel;
            const float* logs = scan.log_decay.row(first, head) + channel * scan.log_decay.strides[2];
            const i64 stride = is_key ? scan.keys.strides[0] : scan.queries.strides[0];
            float values[CHUNK], decays[CHUNK], since_start = 1.0f, until_end = 1.0f;
            EACH_TOKEN(token) {
                values[token] = token < present ? vector[token * stride] : 0.0f;
                decays[token] = token < present ? logs[token * scan.log_decay.strides[0]] : 0.0f;
            }
            EACH_TOKEN(token) {
                decays[token] = decay_of(decays[token]), since_start *= decays[token];
                probes[(is_key * CHUNK + token) * PROBE_STRIDE + channel] = values[token] * since_start;
            }
            if (!is_key) continue;
            totals[channel] = since_start;
            EACH_TOKEN(back) {
                faded[channel * FADED_STRIDE + CHUNK - 1 - back] = values[CHUNK - 1 - back] * until_end;
                until_end *= decays[CHUNK - 1 - back];
            }
        }
        __syncthreads();

        EACH_KEY_TILE EACH_HALF(half) {
            multiply(results[half], state[tile], probes + half * 8 * PROBE_STRIDE + tile * 8, PROBE_STRIDE);
            if (scan.strength.data) multiply(held[half], state[tile], probes + (CHUNK + half * 8) * PROBE_STRIDE + tile * 8, PROBE_STRIDE);
        }
        if (scan.strength.data) {
            EACH_HALF(half) EACH_OF_FOUR held[half].at[i] = written[half].at[i] - held[half].at[i], written[half].at[i] = 0.0f;
            EACH_HALF(half) EACH_HALF(earlier) {
                if (earlier <= half) multiply(written[half], held[earlier], &mixing->write[half * 8][earlier * 8], CHUNK);
            }
        }
        EACH_HALF(half) {
            EACH_HALF(earlier) if (earlier <= half) multiply(results[half], written[earlier], &mixing->read[half * 8][earlier * 8], CHUNK);
            EACH_OF_FOUR if (IN_CHUNK) out.row(first + place_of(half, i), head)[value_of(i)] = results[half].at[i];
        }
        EACH_KEY_TILE {
            EACH_OF_FOUR state[tile].at[i] *= totals[place_of(tile, i)];
            EACH_HALF(half) multiply(state[tile], written[half], faded + tile * 8 * FADED_STRIDE + half * 8, FADED_STRIDE);
        }
    }
    EACH_KEY_TILE EACH_OF_FOUR if (IN_STATE) states.row(blockIdx.x, place_of(tile, i))[value_of(i)] = state[tile].at[i];
}

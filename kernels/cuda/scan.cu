// Recurrences: a scan in chunks, and a single step. Decays are only ever multiplied, so any rate of forgetting is safe.

#define CHUNK 16
#define KEY_TILES (KEY_WIDTH / 16)

// `strength` has no data when values are written as they are. A launch takes `chunks` chunks from position `start`.
struct Scan {
    View queries, keys, values, log_decay, strength;
    int length, start, chunks;

    INLINE int heads() const { return values.shape[1]; }
    INLINE int key_head(int head) const { return head / (heads() / keys.shape[1]); }
    INLINE int value_tiles() const { return (values.shape[2] + 15) / 16; }
};

// Near one, `expf` errs to one side, which adds up over thousands of tokens.
INLINE float decay_of(float logarithm) {
    if (!EXACT) return __expf(logarithm);
    return logarithm > -0.25f ? 1.0f + expm1f(logarithm) : expf(logarithm);
}

// One thread's share of 16 × 16 values, as the right operand of two products: rows `lane / 4` and eight on.
struct __align__(16) Tile {
#if EXACT
    Four rows[2];
    INLINE Four get(int half) const { return rows[half]; }
    INLINE void set(int half, Four values) { rows[half] = values; }
#else
    uint2 rows[2];
    INLINE Four get(int half) const { return from_bf16_pairs(rows[half]); }
    INLINE void set(int half, Four values) { rows[half] = to_bf16_pairs(values); }
#endif
};

template <typename Value>
INLINE Tile tile_of(int lane, Value value) {
    Tile tile;
    EACH(half, 2) {
        Four four;
        EACH_OF_FOUR four.at[i] = value(half * 8 + lane / 4, lane % 4 * 2 + i % 2 + i / 2 * 8);
        tile.set(half, four);
    }
    return tile;
}

// All that one head needs for one chunk, as the tensor cores read it. Tiles of values follow, [value][token].
struct Chunk {
    // [token][channel], decayed from the chunk's start.
    Tile queries[KEY_TILES][32], keys[KEY_TILES][32];
    // [channel][token], decayed to its end.
    Tile faded[KEY_TILES][32];
    // [token][earlier token]: what a query sees of what was written, and what is written of the unexplained values.
    Tile read[32], write[32];
    float totals[KEY_WIDTH];

    INLINE Tile* values(int tile) { return (Tile*)(this + 1) + 32 * tile; }
};

INLINE Chunk* chunk_at(u8* chunks, const Scan& scan, int sequence, int head, int chunk) {
    const i64 index = ((i64)sequence * scan.heads() + head) * scan.chunks + chunk;
    return (Chunk*)(chunks + index * (sizeof(Chunk) + scan.value_tiles() * 32 * sizeof(Tile)));
}

// Does all that does not depend on the state, with a block of 16 × 16 threads for each chunk and head.
KERNEL __launch_bounds__(256) prepare_chunks(u8* chunks, Scan scan) {
    __shared__ __align__(16) float queries[CHUNK][KEY_WIDTH + 8], keys[CHUNK][KEY_WIDTH + 8], decays[CHUNK][KEY_WIDTH + 8];
    __shared__ float overlaps[CHUNK][CHUNK + 1], read[CHUNK][CHUNK + 1], write[CHUNK][CHUNK + 1], strengths[CHUNK];
    const int head = blockIdx.x % scan.heads(), chunk = blockIdx.x / scan.heads(), sequence = blockIdx.y;
    const int position = scan.start + chunk * CHUNK, first = sequence * scan.length + position, count = min(CHUNK, scan.length - position);
    const int lane = threadIdx.x, own = threadIdx.y, thread = own * 16 + lane, key_head = scan.key_head(head);
    Chunk* out = chunk_at(chunks, scan, sequence, head, chunk);

    EACH(turn, (KEY_WIDTH + 63) / 64) if (const int channel = 64 * turn + 4 * lane; channel < KEY_WIDTH) {
        Four query = {}, key = {}, decay = {};
        if (own < count) {
            const float* logs = scan.log_decay.row(first + own, head);
            query = scan.queries.load(scan.queries.row(first + own, key_head), channel);
            key = scan.keys.load(scan.keys.row(first + own, key_head), channel);
            if (scan.log_decay.shape[2] > 1) decay = scan.log_decay.load(logs, channel);
            else EACH_OF_FOUR decay.at[i] = scan.log_decay.get(logs, 0);
        }
        EACH_OF_FOUR decay.at[i] = decay_of(decay.at[i]);
        *(Four*)&queries[own][channel] = query, *(Four*)&keys[own][channel] = key, *(Four*)&decays[own][channel] = decay;
    }
    if (lane == 0) strengths[own] = scan.strength.data && own < count ? scan.strength.get(scan.strength.row(first + own, head), 0) : 0.0f;
    for (int tile = thread / 32; tile < scan.value_tiles(); tile += 8) {
        out->values(tile)[thread % 32] = tile_of(thread % 32, [&](int value, int token) {
            const bool is_there = token < count && tile * 16 + value < scan.values.shape[2];
            return is_there ? scan.values.get(scan.values.row(first + token, head), tile * 16 + value) : 0.0f;
        });
    }
    __syncthreads();

    // Each half of a warp follows one key as it fades through the chunk.
    float faded[KEY_TILES] = {}, by_query = 0.0f, by_key = 0.0f;
    for (int token = own & ~1; token < CHUNK; token++) {
        float query_sum = 0.0f, key_sum = 0.0f;
        EACH(at, KEY_TILES) {
            const float key = keys[token][at * 16 + lane];
            faded[at] = token == own ? key : faded[at] * decays[token][at * 16 + lane];
            query_sum = fmaf(faded[at], queries[token][at * 16 + lane], query_sum), key_sum = fmaf(faded[at], key, key_sum);
        }
        for (int step = 8; step; step /= 2) {
            query_sum += __shfl_xor_sync(~0u, query_sum, step), key_sum += __shfl_xor_sync(~0u, key_sum, step);
        }
        if (lane == token) by_query = query_sum, by_key = key_sum;
    }
    read[lane][own] = by_query, overlaps[lane][own] = by_key;
    __syncthreads();

    if (thread < KEY_WIDTH) {
        float until_end[CHUNK], since_start = 1.0f;
        until_end[CHUNK - 1] = 1.0f;
        EACH(back, CHUNK - 1) until_end[CHUNK - 2 - back] = until_end[CHUNK - 1 - back] * decays[CHUNK - 1 - back][thread];
        EACH(token, CHUNK) {
            since_start *= decays[token][thread];
            decays[token][thread] = keys[token][thread] * until_end[token];
            queries[token][thread] *= since_start, keys[token][thread] *= since_start;
        }
        out->totals[thread] = since_start;
    } else if (own == CHUNK - 1) {
        float column[CHUNK];
        EACH(token, CHUNK) {
            float value = token == lane;
            EACH(earlier, token) value = fmaf(-overlaps[token][earlier], column[earlier], value);
            write[token][lane] = column[token] = value * strengths[token];
        }
    }
    __syncthreads();

    const int warp = thread / 32, member = thread % 32;
    for (int tile = warp; tile < KEY_TILES; tile += 8) {
        out->queries[tile][member] = tile_of(member, [&](int token, int at) { return queries[token][tile * 16 + at]; });
        out->keys[tile][member] = tile_of(member, [&](int token, int at) { return keys[token][tile * 16 + at]; });
        out->faded[tile][member] = tile_of(member, [&](int at, int token) { return decays[token][tile * 16 + at]; });
    }
    if (warp == 6) out->read[member] = tile_of(member, [&](int token, int earlier) { return read[token][earlier]; });
    if (warp == 7) out->write[member] = tile_of(member, [&](int token, int earlier) { return write[token][earlier]; });
}

INLINE u32 to_tf32(float value) {
    u32 bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return bits;
}

INLINE void mma_tf32(Four& sum, const u32* a, const u32* b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sum.at[0]), "+f"(sum.at[1]), "+f"(sum.at[2]), "+f"(sum.at[3])
        : "r"(a[0]), "r"(a[2]), "r"(a[1]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// sums += a · bᵀ, for 16 × 16 values in the layout of two products' results. So a result can be the next left operand.
INLINE void multiply(Four* sums, const Four* a, const Tile b) {
#if EXACT
    // Three products of halves have the accuracy of f32. The mma truncates its sums, so the long one is kept outside.
    const auto split = [](float value, u32& high, u32& low) { high = to_tf32(value), low = to_tf32(value - __uint_as_float(high)); };
    EACH(half, 2) EACH(depth, 2) {
        u32 a_high[4], a_low[4], b_high[2], b_low[2];
        EACH_OF_FOUR split(a[depth].at[i], a_high[i], a_low[i]);
        EACH(i, 2) split(b.rows[half].at[2 * depth + i], b_high[i], b_low[i]);
        Four part = {};
        mma_tf32(part, a_low, b_high), mma_tf32(part, a_high, b_low), mma_tf32(part, a_high, b_high);
        EACH_OF_FOUR sums[half].at[i] += part.at[i];
    }
#else
    const uint2 low = to_bf16_pairs(a[0]), high = to_bf16_pairs(a[1]);
    const u32 left[4] = {low.x, low.y, high.x, high.y};
    EACH(half, 2) mma_bf16(sums[half], left, b.rows[half].x, b.rows[half].y);
#endif
}

#define LOADERS 2

// A block takes one head of one sequence through the chunks, of which STAGES fit in shared memory.
// A warp keeps the transposed state of 16 value columns in its registers, and the last warps only fetch.
KERNEL __launch_bounds__(32 * (8 + LOADERS)) run_chunks(View out, View states, u8* chunks, Scan scan) {
    extern __shared__ Four shared[];
    const int warps = blockDim.y - LOADERS, parts = (scan.value_tiles() + warps - 1) / warps, line = blockIdx.x / parts;
    const int sequence = line / scan.heads(), head = line % scan.heads(), lane = threadIdx.x, first_tile = blockIdx.x % parts * warps;
    const int key_width = scan.keys.shape[2], value_width = scan.values.shape[2], value_tile = first_tile + threadIdx.y;
    const auto stage_of = [&](u32 chunk) { return (Chunk*)((u8*)shared + chunk % STAGES * (sizeof(Chunk) + warps * 32 * sizeof(Tile))); };
    const auto meet = [] { asm volatile("barrier.sync 0;" ::: "memory"); };
    if (threadIdx.y >= warps) {
        const int own = 16 * ((threadIdx.y - warps) * 32 + lane), step = 16 * 32 * LOADERS;
        const int value_bytes = min(warps, scan.value_tiles() - first_tile) * 32 * sizeof(Tile);
        for (int chunk = 0; chunk < scan.chunks + STAGES - 1; chunk++) {
            if (chunk >= STAGES - 1) {
                asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
                meet();
            }
            if (chunk < scan.chunks) {
                Chunk* source = chunk_at(chunks, scan, sequence, head, chunk);
                const u32 stage = __cvta_generic_to_shared(stage_of(chunk));
                EACH(turn, (sizeof(Chunk) + step - 1) / step) if (const int at = own + turn * step; at < sizeof(Chunk)) copy_async(stage + at, (u8*)source + at);
                for (int at = own; at < value_bytes; at += step) copy_async(stage + sizeof(Chunk) + at, (u8*)source->values(first_tile) + at);
            }
            asm volatile("cp.async.commit_group;");
        }
        return;
    }

    const auto value_of = [&](int i) { return value_tile * 16 + lane / 4 + i / 2 * 8; };
    const auto place_of = [&](int eighth, int i) { return eighth * 8 + lane % 4 * 2 + i % 2; };
#define EACH_OF_STATE EACH(eighth, 2 * KEY_TILES) EACH_OF_FOUR if (place_of(eighth, i) < key_width && value_of(i) < value_width)
    Four state[2 * KEY_TILES] = {};
    EACH_OF_STATE state[eighth].at[i] = states.row(line, place_of(eighth, i))[value_of(i)];

    // Results are dense, so one pointer that moves on serves all of this thread's.
    const int shift = 2 - out.narrow, token_bytes = out.strides[0] << shift;
    u8* own = (u8*)out.row(sequence * scan.length + scan.start + place_of(0, 0), head) + (value_of(0) << shift);
    for (int index = 0; index < scan.chunks; index++, own += CHUNK * token_bytes) {
        meet();
        Chunk& chunk = *stage_of(index);
        const Tile values = chunk.values(threadIdx.y)[lane];
        Four written[2], results[2] = {};
        EACH(half, 2) EACH_OF_FOUR written[half].at[i] = values.get(i / 2).at[2 * half + i % 2];
        if (scan.strength.data) {
            Four held[2] = {};
            EACH(tile, KEY_TILES) {
                multiply(held, state + 2 * tile, chunk.keys[tile][lane]);
                multiply(results, state + 2 * tile, chunk.queries[tile][lane]);
            }
            EACH(half, 2) EACH_OF_FOUR held[half].at[i] = written[half].at[i] - held[half].at[i], written[half].at[i] = 0.0f;
            multiply(written, held, chunk.write[lane]);
        } else {
            EACH(tile, KEY_TILES) multiply(results, state + 2 * tile, chunk.queries[tile][lane]);
        }
        multiply(results, written, chunk.read[lane]);
        EACH(tile, KEY_TILES) {
            EACH(half, 2) EACH_OF_FOUR state[2 * tile + half].at[i] *= chunk.totals[place_of(2 * tile + half, i)];
            multiply(state + 2 * tile, written, chunk.faded[tile][lane]);
        }
        const int count = scan.length - scan.start - index * CHUNK;
#define EACH_RESULT EACH(half, 2) EACH_OF_FOUR if (place_of(half, i) < count && value_of(i) < value_width)
#define RESULT(type) ((type*)(own + (half * 8 + i % 2) * token_bytes))[i / 2 * 8]
        if (out.narrow) {
            EACH_RESULT RESULT(u16) = to_bf16_pair(results[half].at[i], 0.0f);
        } else {
            EACH_RESULT RESULT(float) = results[half].at[i];
        }
    }
    EACH_OF_STATE states.row(line, place_of(eighth, i))[value_of(i)] = state[eighth].at[i];
}

// One token of each sequence. A block takes 32 value columns of one head, and a warp every eighth row of them.
KERNEL __launch_bounds__(256) step(View out, BATCH states, Scan scan) {
    __shared__ float parts[2][8][32], keys[KEY_WIDTH], queries[KEY_WIDTH], decays[KEY_WIDTH];
    const int sequence = blockIdx.y / scan.heads(), head = blockIdx.y % scan.heads(), key_width = scan.keys.shape[2];
    const int column = blockIdx.x * 32 + threadIdx.x, is_there = column < scan.values.shape[2];
    const View own = states[sequence];
    const auto total = [&](int turn, float part) {
        parts[turn][threadIdx.y][threadIdx.x] = part;
        __syncthreads();
        float sum = 0.0f;
        EACH(warp, 8) sum += parts[turn][warp][threadIdx.x];
        return sum;
    };
    float state[KEY_WIDTH / 8] = {}, held = 0.0f, result = 0.0f, *first = own.row(head, threadIdx.y) + column;
    const int stride = 8 * own.strides[1];
#define EACH_OWN_ROW EACH(at, KEY_WIDTH / 8) if (const int row = at * 8 + threadIdx.y; row < key_width && is_there)
    EACH_OWN_ROW state[at] = first[at * stride];
    if (const int row = threadIdx.y * 32 + threadIdx.x; row < key_width) {
        keys[row] = scan.keys.get(scan.keys.row(sequence, scan.key_head(head)), row);
        queries[row] = scan.queries.get(scan.queries.row(sequence, scan.key_head(head)), row);
        decays[row] = decay_of(scan.log_decay.get(scan.log_decay.row(sequence, head), scan.log_decay.shape[2] > 1 ? row : 0));
    }
    __syncthreads();
    EACH_OWN_ROW state[at] *= decays[row], held = fmaf(state[at], keys[row], held);
    float written = is_there ? scan.values.get(scan.values.row(sequence, head), column) : 0.0f;
    if (scan.strength.data) written = scan.strength.get(scan.strength.row(sequence, head), 0) * (written - total(0, held));
    EACH_OWN_ROW {
        first[at * stride] = state[at] = fmaf(keys[row], written, state[at]);
        result = fmaf(state[at], queries[row], result);
    }
    result = total(1, result);
    if (threadIdx.y == 0 && is_there) out.set(out.row(sequence, head), column, result);
}

// Causal attention on BF16 tensor cores, with a running softmax so that scores never leave registers.

#define WARPS 8
#define QUERIES (16 * WARPS)
#define KEYS 32
// The padding spreads a tile's rows over the banks of shared memory.
#define KEY_STRIDE (KEY_WIDTH + 8)
#define VALUE_STRIDE (VALUE_WIDTH + 8)
#define TILE_SIZE (KEYS * (KEY_STRIDE + VALUE_STRIDE))
#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)

INLINE void mma(Four& sum, const u32* a, const u32* b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sum.at[0]), "+f"(sum.at[1]), "+f"(sum.at[2]), "+f"(sum.at[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Starts copying a tile's rows. Those past `last` repeat it, and are masked out later.
template <int WIDTH>
INLINE void fetch(u32 tile, const u16* rows, i64 stride, int first, int last) {
    for (int at = threadIdx.y * 32 + threadIdx.x; at < KEYS * WIDTH / 8; at += 32 * WARPS) {
        const int row = at / (WIDTH / 8), column = at % (WIDTH / 8) * 8;
        const u16* source = rows + min(first + row, last) * stride + column;
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(tile + 2 * (row * (WIDTH + 8) + column)), "l"(source));
    }
}

// A block takes 128 queries of one head, and a warp 16 of them. Keys and values are dense [tokens, key heads, width].
KERNEL __launch_bounds__(32 * WARPS) attend(View out, View queries, const u16* keys, const u16* values, int key_heads, int length, float scale) {
    extern __shared__ Four shared[];
    const u32 tiles = (u32)__cvta_generic_to_shared(shared);
    const int heads = queries.shape[1], head = blockIdx.x % heads, start = blockIdx.x / heads * length, lane = threadIdx.x;
    // The longest rows go first, so that the last blocks to finish are short.
    const int block_first = (gridDim.y - 1 - blockIdx.y) * QUERIES, last = min(length, block_first + QUERIES) - 1;
    const int warp_first = block_first + 16 * threadIdx.y, position = warp_first + lane / 4, pair = lane % 4 * 2;
    const i64 origin = (i64)start * key_heads + head / (heads / key_heads);
    const auto fetch_tile = [&](int first) {
        const u32 tile = tiles + 2 * (first / KEYS % 2) * TILE_SIZE;
        fetch<KEY_WIDTH>(tile, keys + origin * KEY_WIDTH, (i64)key_heads * KEY_WIDTH, first, last);
        fetch<VALUE_WIDTH>(tile + 2 * KEYS * KEY_STRIDE, values + origin * VALUE_WIDTH, (i64)key_heads * VALUE_WIDTH, first, last);
    };
    fetch_tile(0);

    u32 query[KEY_WIDTH / 16][4];
    EACH(step, KEY_WIDTH / 16) EACH_OF_FOUR {
        const float* source = queries.row(start + min(position + i % 2 * 8, last), head) + step * 16 + i / 2 * 8 + pair;
        query[step][i] = to_bf16_pair(source[0], source[1]);
    }
    Four sums[VALUE_WIDTH / 8] = {};
    float tops[2] = {-3e38f, -3e38f}, totals[2] = {};
    scale *= 1.44269504f;

    for (int first = 0; first <= last; first += KEYS) {
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncthreads();
        if (first + KEYS <= last) fetch_tile(first + KEYS);
        if (first > warp_first + 15) continue;
        const u32 key_tile = tiles + 2 * (first / KEYS % 2) * TILE_SIZE, value_tile = key_tile + 2 * KEYS * KEY_STRIDE;

        Four scores[KEYS / 8] = {};
        EACH(step, KEY_WIDTH / 16) EACH(half, KEYS / 16) {
            u32 b[4];
            const int at = (half * 16 + lane % 8 + lane / 16 * 8) * KEY_STRIDE + step * 16 + (lane & 8);
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                         : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(key_tile + 2 * at));
            mma(scores[2 * half], query[step], b), mma(scores[2 * half + 1], query[step], b + 2);
        }

        float raised[2] = {tops[0], tops[1]};
        EACH(tile, KEYS / 8) EACH_OF_FOUR {
            float& score = scores[tile].at[i];
            score = first + tile * 8 + pair + i % 2 <= position + i / 2 * 8 ? score * scale : -INFINITE;
            raised[i / 2] = fmaxf(raised[i / 2], score);
        }
        if (__any_sync(~0u, raised[0] > tops[0] || raised[1] > tops[1])) EACH(row, 2) {
            for (int step = 1; step < 4; step *= 2) raised[row] = fmaxf(raised[row], __shfl_xor_sync(~0u, raised[row], step));
            const float kept = exp2f(tops[row] - raised[row]);
            tops[row] = raised[row], totals[row] *= kept;
            EACH(tile, VALUE_WIDTH / 8) sums[tile].at[2 * row] *= kept, sums[tile].at[2 * row + 1] *= kept;
        }

        EACH(half, KEYS / 16) {
            u32 odds[4];
            EACH_OF_FOUR {
                const float* two = scores[2 * half + i / 2].at + i % 2 * 2;
                const float low = exp2f(two[0] - tops[i % 2]), high = exp2f(two[1] - tops[i % 2]);
                totals[i % 2] += low + high, odds[i] = to_bf16_pair(low, high);
            }
            EACH(step, VALUE_WIDTH / 16) {
                u32 b[4];
                const int at = (half * 16 + lane % 16) * VALUE_STRIDE + step * 16 + lane / 16 * 8;
                asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                             : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(value_tile + 2 * at));
                mma(sums[2 * step], odds, b), mma(sums[2 * step + 1], odds, b + 2);
            }
        }
    }

    EACH(row, 2) {
        for (int step = 1; step < 4; step *= 2) totals[row] += __shfl_xor_sync(~0u, totals[row], step);
        if (position + row * 8 > last) continue;
        float *results = out.row(start + position + row * 8, head) + pair, factor = 1.0f / totals[row];
        EACH(tile, VALUE_WIDTH / 8) {
            *(float2*)(results + tile * 8) = make_float2(sums[tile].at[2 * row] * factor, sums[tile].at[2 * row + 1] * factor);
        }
    }
}

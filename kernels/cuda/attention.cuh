// What the kernels of causal attention share. A block takes 128 queries of one head, and a warp 16 of them.

#define WARPS 8
#define QUERIES (16 * WARPS)

// All are BF16 [tokens, heads, width]. A lone sequence may have `past` keys from before its queries.
struct Attention {
    View queries, keys, values;
    int length, past;
    float scale;
};

// The rows of one head of one sequence. Those past `last` repeat it, and are masked out later.
struct Rows {
    const u16* data;
    int stride, last;

    INLINE const u16* operator[](int index) const { return data + (i64)min(index, last) * stride; }
};

// A block's share of the work, and a thread's running softmax over two queries.
struct Task {
    Rows queries, keys, values;
    int head, start, first, position, past;
    float scale, tops[2] = {-3e38f, -3e38f}, totals[2] = {};

    INLINE Task(const Attention& all) : past(all.past), scale(all.scale * 1.44269504f) {
        const int heads = all.queries.shape[1];
        head = blockIdx.x % heads, start = blockIdx.x / heads * all.length;
        // The longest rows go first, so that the last blocks to finish are short.
        first = (gridDim.y - 1 - blockIdx.y) * QUERIES, position = first + 16 * threadIdx.y + threadIdx.x / 4;
        const int last = min(all.length, first + QUERIES) - 1, key_head = head / (heads / all.keys.shape[1]);
        queries = {(const u16*)all.queries.row(start, head), (int)all.queries.strides[0], last};
        keys = {(const u16*)all.keys.row(start, key_head), (int)all.keys.strides[0], past + last};
        values = {(const u16*)all.values.row(start, key_head), (int)all.values.strides[0], past + last};
    }

    static INLINE float power_of_two(float exponent) {
        asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
        return exponent;
    }

    // Turns the scores of the keys from `first_key` into odds, and brings the sums so far to the same scale.
    template <int KEYS>
    INLINE void weigh(Four* scores, int first_key, u32 (*odds)[4], Four* sums) {
        if (first_key + KEYS > past + first) EACH(tile, KEYS / 8) EACH_OF_FOUR {
            const int key = first_key + tile * 8 + threadIdx.x % 4 * 2 + i % 2;
            if (key > past + position + i / 2 * 8) scores[tile].at[i] = -INFINITE;
        }
        float kept[2];
        EACH(row, 2) {
            float top = tops[row], total = 0.0f;
            EACH(tile, KEYS / 8) top = fmaxf(top, fmaxf(scores[tile].at[2 * row], scores[tile].at[2 * row + 1]));
            EACH(step, 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, 1 << step));
            EACH(tile, KEYS / 8) {
                float two[2];
                EACH(i, 2) total += two[i] = power_of_two(fmaf(scores[tile].at[2 * row + i], scale, -top * scale));
                odds[tile / 2][tile % 2 * 2 + row] = to_bf16_pair(two[0], two[1]);
            }
            kept[row] = power_of_two((tops[row] - top) * scale);
            tops[row] = top, totals[row] = fmaf(totals[row], kept[row], total);
        }
        if (__any_sync(~0u, kept[0] < 1.0f || kept[1] < 1.0f)) EACH(tile, VALUE_WIDTH / 8) EACH_OF_FOUR sums[tile].at[i] *= kept[i / 2];
    }

    INLINE void finish(const View& out, const Four* sums) {
        EACH(row, 2) {
            EACH(step, 2) totals[row] += __shfl_xor_sync(~0u, totals[row], 1 << step);
            if (position + row * 8 > queries.last) continue;
            float *results = out.row(start + position + row * 8, head), factor = 1.0f / totals[row];
            EACH(tile, VALUE_WIDTH / 8) {
                const float2 two = {sums[tile].at[2 * row] * factor, sums[tile].at[2 * row + 1] * factor};
                if (out.narrow) ((u32*)results)[tile * 4 + threadIdx.x % 4] = to_bf16_pair(two.x, two.y);
                else ((float2*)results)[tile * 4 + threadIdx.x % 4] = two;
            }
        }
    }
};

// Threads copy sixteen rows at a time, and sixteen pieces of sixteen bytes from each.
INLINE u32 own_row() { return threadIdx.y * 2 + threadIdx.x / 16; }
INLINE u32 own_piece() { return threadIdx.x % 16; }

// Starts copying COUNT rows from `first` to shared memory. This thread's first piece goes to `place`, rows lie ROW bytes
// apart there, and runs of sixteen pieces RUN bytes.
template <int COUNT, int WIDTH, int ROW, int RUN>
INLINE void fetch(const Rows& rows, int first, u32 place) {
    EACH(pass, COUNT / 16) {
        const u16* source = rows[first + own_row() + 16 * pass] + 8 * own_piece();
        EACH(run, (WIDTH + 127) / 128) if (128 * run + 128 <= WIDTH || 128 * run + 8 * own_piece() < WIDTH) {
            copy_async(place + 16 * pass * ROW + run * RUN, source + 128 * run);
        }
    }
}

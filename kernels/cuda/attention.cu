// Causal attention on the tensor cores of any supported GPU. Scores never leave registers.

#define KEYS 32
// The padding spreads a tile's rows over the banks of shared memory.
#define KEY_STRIDE (KEY_WIDTH + 8)
#define VALUE_STRIDE (VALUE_WIDTH + 8)

KERNEL __launch_bounds__(32 * WARPS) attend(View out, Attention all) {
    extern __shared__ Four shared[];
    Task task(all);
    const int lane = threadIdx.x;
    const auto key_tile = [&](int first) { return (u32)__cvta_generic_to_shared(shared) + first / KEYS % 2 * 2 * KEYS * (KEY_STRIDE + VALUE_STRIDE); };
    const auto value_tile = [&](int first) { return key_tile(first) + 2 * KEYS * KEY_STRIDE; };
    const auto fetch_tiles = [&](int first) {
        fetch<KEYS, KEY_WIDTH, 2 * KEY_STRIDE, 256>(task.keys, first, key_tile(first) + 2 * own_row() * KEY_STRIDE + 16 * own_piece());
        fetch<KEYS, VALUE_WIDTH, 2 * VALUE_STRIDE, 256>(task.values, first, value_tile(first) + 2 * own_row() * VALUE_STRIDE + 16 * own_piece());
    };
    fetch_tiles(0);

    u32 query[KEY_WIDTH / 16][4];
    EACH(step, KEY_WIDTH / 16) EACH_OF_FOUR query[step][i] = ((const u32*)task.queries[task.position + i % 2 * 8])[step * 8 + i / 2 * 4 + lane % 4];
    Four sums[VALUE_WIDTH / 8] = {};

    for (int first = 0; first <= task.keys.last; first += KEYS) {
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncthreads();
        if (first + KEYS <= task.keys.last) fetch_tiles(first + KEYS);
        if (first > task.past + task.first + 16 * threadIdx.y + 15) continue;

        Four scores[KEYS / 8] = {};
        u32 b[4], odds[KEYS / 16][4];
        EACH(step, KEY_WIDTH / 16) EACH(half, KEYS / 16) {
            const int at = (half * 16 + lane % 8 + lane / 16 * 8) * KEY_STRIDE + step * 16 + (lane & 8);
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                         : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(key_tile(first) + 2 * at));
            EACH(i, 2) mma_bf16(scores[2 * half + i], query[step], b[2 * i], b[2 * i + 1]);
        }
        task.weigh<KEYS>(scores, first, odds, sums);
        EACH(half, KEYS / 16) EACH(step, VALUE_WIDTH / 16) {
            const int at = (half * 16 + lane % 16) * VALUE_STRIDE + step * 16 + lane / 16 * 8;
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                         : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(value_tile(first) + 2 * at));
            EACH(i, 2) mma_bf16(sums[2 * step + i], odds[half], b[2 * i], b[2 * i + 1]);
        }
    }
    task.finish(out, sums);
}

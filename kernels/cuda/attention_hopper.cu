// Causal attention on Hopper's warpgroup products, for widths that are multiples of 64.

#define KEYS 80
#define FOUR(x) "+f"(x.at[0]), "+f"(x.at[1]), "+f"(x.at[2]), "+f"(x.at[3])
#define EIGHT_FOURS(x) FOUR(x[0]), FOUR(x[1]), FOUR(x[2]), FOUR(x[3]), FOUR(x[4]), FOUR(x[5]), FOUR(x[6]), FOUR(x[7])
#define FIRST_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"

// A tile is slabs of 64 columns, whose rows of 128 bytes are swizzled as the tensor cores expect.
template <int COUNT, int WIDTH>
INLINE void fetch_slabs(u32 tile, const Rows& rows, int first) {
    const u32 row = own_row(), piece = own_piece();
    fetch<COUNT, WIDTH, 128, 256 * COUNT>(rows, first, tile + (piece / 8 * COUNT + row) * 128 + (piece ^ row) % 8 * 16);
}

// An operand `offset` bytes into a tile, with that swizzle and 1024 bytes between groups of eight rows.
INLINE i64 describe(u32 tile, u32 offset) { return 0x4000004000000000 | ((tile >> 4 | 0x10000) + offset / 16); }

INLINE void multiply_keys(Four* scores, i64 queries, i64 keys, int accumulate) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %42, 0;"
                 "wgmma.mma_async.sync.aligned.m64n80k16.f32.bf16.bf16 {" FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39}, %40, %41, p, 1, 1, 0, 0; }"
                 : EIGHT_FOURS(scores), FOUR(scores[8]), FOUR(scores[9])
                 : "l"(queries), "l"(keys), "r"(accumulate));
}

INLINE void multiply_values(Four* sums, const u32* odds, i64 values) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" FIRST_32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;"
                 : EIGHT_FOURS(sums)
                 : "r"(odds[0]), "r"(odds[1]), "r"(odds[2]), "r"(odds[3]), "l"(values));
}

// Keeps the compiler from moving uses of registers across the products that own them.
template <int COUNT>
INLINE void pin(Four* fours) {
    EACH(at, COUNT) asm volatile("" : FOUR(fours[at])::"memory");
}

// The two warpgroups meet at opposite points of a turn, so that one multiplies while the other takes its softmax.
KERNEL __launch_bounds__(32 * WARPS, 1) attend(View out, Attention all) {
    extern __shared__ Four shared[];
    Task task(all);
    const u32 group = __shfl_sync(~0u, threadIdx.y / 4, 0), turns = task.keys.last / KEYS + 1;
    const u32 queries = (__cvta_generic_to_shared(shared) + 1023) & ~1023u;
    const auto keys = [&](u32 turn) { return queries + 2 * KEY_WIDTH * (QUERIES + turn % 2 * KEYS); };
    const auto values = [&](u32 turn) { return keys(0) + 4 * KEYS * KEY_WIDTH + turn % 2 * 2 * KEYS * VALUE_WIDTH; };
    // Turn `t` scores the keys of tile `t` and adds the values of tile `t − 1`.
    const auto fetch_after = [&](u32 turn) {
        if (turn + 1 < turns) fetch_slabs<KEYS, KEY_WIDTH>(keys(turn + 1), task.keys, (turn + 1) * KEYS);
        if (turn < turns) fetch_slabs<KEYS, VALUE_WIDTH>(values(turn), task.values, turn * KEYS);
    };
    const auto meet = [] { asm volatile("cp.async.wait_all; fence.proxy.async.shared::cta; barrier.sync 0;" ::: "memory"); };
    Four sums[VALUE_WIDTH / 8] = {}, scores[KEYS / 8] = {};
    u32 odds[KEYS / 16][4];
    const auto take = [&](u32 turn, bool has_keys, bool has_values) {
        if (group == 0) meet();
        pin<VALUE_WIDTH / 8>(sums);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        if (has_keys) EACH(step, KEY_WIDTH / 16) {
            const auto offset = [&](int rows) { return step / 4 * rows * 128 + step % 4 * 32; };
            multiply_keys(scores, describe(queries + group * 64 * 128, offset(QUERIES)), describe(keys(turn), offset(KEYS)), step > 0);
        }
        if (has_values) EACH(step, KEYS / 16) EACH(slab, VALUE_WIDTH / 64) {
            multiply_values(sums + 8 * slab, odds[step], describe(values(turn - 1), (slab * KEYS + step * 16) * 128));
        }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        if (group == 0 && has_keys) fetch_after(turn);
        asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
        pin<KEYS / 8>(scores), pin<VALUE_WIDTH / 8>(sums);
        if (!has_keys) return;
        if (group == 1) meet(), fetch_after(turn + 1);
        task.weigh<KEYS>(scores, turn * KEYS, odds, sums);
    };

    fetch_slabs<QUERIES, KEY_WIDTH>(queries, task.queries, task.first);
    fetch_slabs<KEYS, KEY_WIDTH>(keys(0), task.keys, 0);
    if (group == 1) meet(), fetch_after(0);
    take(0, true, false);
    for (u32 turn = 1; turn < turns; turn++) take(turn, true, true);
    take(turns, false, true);
    task.finish(out, sums);
}

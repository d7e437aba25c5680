// Choosing experts, sorting tokens by them, and adding their results up.

struct Selection {
    u32 softmax, renormalize, per_token, groups, kept_groups;
    float scale;
};

// Shared memory holds, for each warp, a rank for every expert and then for every group.
KERNEL route(u32* experts, float* weights, View logits, const float* bias, Selection rule) {
    extern __shared__ float shared[];
    TAKE_ROW(logits);
    const float* values = logits.line(line);
    float *ranks = shared + threadIdx.y * (width + rule.groups), *group_ranks = ranks + width, total = 0.0f;
    int place;
    const float top = warp_argmax(values, width, place);
    for (int expert = lane; expert < width; expert += 32) total += expf(values[expert] - top);
    total = warp_sum(total);
    const auto score = [&](int expert) { return rule.softmax ? expf(values[expert] - top) / total : sigmoid(values[expert]); };
    for (int expert = lane; expert < width; expert += 32) ranks[expert] = score(expert) + (bias ? bias[expert] : 0.0f);
    __syncwarp();
    const auto take_best = [&](float* list, int count) {
        warp_argmax(list, count, place);
        __syncwarp();
        if (lane == 0) list[place] = -INFINITE;
        __syncwarp();
    };

    if (rule.kept_groups < rule.groups) {
        const int size = width / rule.groups;
        for (int group = lane; group < rule.groups; group += 32) {
            float first = -INFINITE, second = -INFINITE;
            for (int at = group * size; at < (group + 1) * size; at++) {
                second = fmaxf(second, fminf(first, ranks[at])), first = fmaxf(first, ranks[at]);
            }
            group_ranks[group] = size > 1 ? first + second : first;
        }
        __syncwarp();
        for (int kept = 0; kept < rule.kept_groups; kept++) take_best(group_ranks, rule.groups);
        for (int expert = lane; expert < width; expert += 32) {
            if (group_ranks[expert / size] != -INFINITE) ranks[expert] = -INFINITE;
        }
        __syncwarp();
    }

    experts += (i64)line * rule.per_token, weights += (i64)line * rule.per_token;
    float chosen = 0.0f;
    for (int pick = 0; pick < rule.per_token; pick++) {
        take_best(ranks, width);
        chosen += score(place);
        if (lane == pick % 32) experts[pick] = place;
    }
    const float factor = rule.scale / (rule.renormalize ? chosen + 1e-20f : 1.0f);
    for (int pick = lane; pick < rule.per_token; pick += 32) weights[pick] = score(experts[pick]) * factor;
}

#define SORTERS 1024
#define EACH_OWN_ROUTE \
    _Pragma("unroll 8") for (int route = threadIdx.x; route < routes.count; route += SORTERS) if (routes.matrix(route) == blockIdx.x)

// A block for each expert.
KERNEL __launch_bounds__(SORTERS) count_routes(u32* counts, Routes routes) {
    __shared__ u32 total;
    if (threadIdx.x == 0) total = 0;
    __syncthreads();
    u32 count = 0;
    EACH_OWN_ROUTE count++;
    count = __reduce_add_sync(~0u, count);
    if (threadIdx.x % 32 == 0) atomicAdd(&total, count);
    __syncthreads();
    if (threadIdx.x == 0) counts[blockIdx.x] = total;
}

// Gives each route a row between its expert's `bounds`, in an order that timing cannot change. Spare rows read token 0.
KERNEL __launch_bounds__(SORTERS) place_routes(u32* sources, u32* picks, const u32* bounds, Routes routes) {
    __shared__ u32 totals[32];
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    u32 count = 0;
    EACH_OWN_ROUTE count++;
    u32 up_to_here = count;
    for (int step = 1; step < 32; step *= 2) {
        const u32 before = __shfl_up_sync(~0u, up_to_here, step);
        if (lane >= step) up_to_here += before;
    }
    if (lane == 31) totals[warp] = up_to_here;
    __syncthreads();
    u32 row = bounds[blockIdx.x] + __reduce_add_sync(~0u, lane < warp ? totals[lane] : 0) + up_to_here - count;
    const u32 filled = bounds[blockIdx.x] + __reduce_add_sync(~0u, totals[lane]);
    EACH_OWN_ROUTE sources[row] = route / routes.per_token, picks[route] = row++;
    for (u32 spare = filled + threadIdx.x; spare < bounds[blockIdx.x + 1]; spare += SORTERS) sources[spare] = 0;
}

// With no `picks`, the rows of `x` are in the routes' order.
KERNEL combine(View out, View x, Routes routes, const float* weights, const u32* picks) {
    TAKE_FOUR(out);
    Four sum = {};
    for (int first = row * routes.per_token, end = first + routes.per_token; first < end; first += 4) {
        // A route that is not taken reads row 0, which may hold anything.
        bool is_taken[4];
        int rows[4];
        EACH(at, 4) {
            const int route = min(first + at, end - 1), pick = picks ? picks[route] : route;
            is_taken[at] = first + at < end && routes.matrix(route) < routes.matrices, rows[at] = is_taken[at] ? pick : 0;
        }
        Four values[4];
        x.load_all<4>(values, [&](int at) { return x.row(0, rows[at]); }, [&](int) { return column; });
        EACH(at, 4) if (is_taken[at]) EACH_OF_FOUR sum.at[i] = fmaf(values[at].at[i], weights[first + at], sum.at[i]);
    }
    out.store(out.row(matrix, row), column, sum);
}

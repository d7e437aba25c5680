// Attention for the latest token of each sequence. Spans of its cache are taken apart, and then merged.

#define MAX_SPAN 128

// A warp takes one head over one span. A row of `parts` gets the weighted values, the top score and the odds' sum.
KERNEL __launch_bounds__(256) attend_spans(View parts, View queries, BATCH all_keys, BATCH all_values, int span, float scale) {
    __shared__ float all_odds[8][MAX_SPAN];
    const int sequence = blockIdx.z, heads = queries.shape[1], head = blockIdx.y * blockDim.y + threadIdx.y, lane = threadIdx.x;
    const View keys = all_keys[sequence], values = all_values[sequence];
    const int first = blockIdx.x * span, count = min(span, keys.shape[0] - first), key_head = head / (heads / keys.shape[1]);
    if (head >= heads || count <= 0) return;
    float *odds = all_odds[threadIdx.y], top = -INFINITE, total = 0.0f;
    Four rows[8];
    const auto load = [&](const View& view, int start, int column) {
        view.load_all<8>(rows, [&](int at) { return view.row(first + min(start + at, count - 1), key_head); }, [&](int) { return column; });
    };

    for (int start = 0; start < count; start += 8) {
        float sums[8] = {};
        for (int column = 4 * lane; column < keys.shape[2]; column += 128) {
            const Four query = queries.load(queries.row(sequence, head), column);
            load(keys, start, column);
            EACH(at, 8) EACH_OF_FOUR sums[at] = fmaf(query.at[i], rows[at].at[i], sums[at]);
        }
        EACH(at, 8) top = fmaxf(top, odds[start + at] = warp_sum(sums[at]) * scale);
    }
    __syncwarp();
    for (int at = lane; at < count; at += 32) total += odds[at] = expf(odds[at] - top);
    total = warp_sum(total);
    __syncwarp();

    float* out = parts.row(sequence * heads + head, blockIdx.x);
    for (int column = 4 * lane; column < values.shape[2]; column += 128) {
        Four sum = {};
        for (int start = 0; start < count; start += 8) {
            load(values, start, column);
            EACH(at, 8) if (start + at < count) EACH_OF_FOUR sum.at[i] = fmaf(odds[start + at], rows[at].at[i], sum.at[i]);
        }
        *(Four*)(out + column) = sum;
    }
    if (lane == 0) out[parts.shape[2] - 2] = top, out[parts.shape[2] - 1] = total;
}

// A block takes 32 columns of one head, and a warp every eighth span.
KERNEL __launch_bounds__(256) merge_spans(View out, View parts, BATCH all_keys, int span) {
    __shared__ float sums[8][32], totals[8];
    const int line = blockIdx.x, column = blockIdx.y * 32 + threadIdx.x, width = parts.shape[2];
    const int spans = (all_keys.lengths[line / out.shape[1]] + span - 1) / span;
    float top = -INFINITE, total = 0.0f, sum = 0.0f;
    for (int at = threadIdx.x; at < spans; at += 32) top = fmaxf(top, parts.row(line, at)[width - 2]);
    top = warp_max(top);
#pragma unroll 4
    for (int at = threadIdx.y; at < spans; at += 8) {
        const float *part = parts.row(line, at), share = expf(part[width - 2] - top);
        total = fmaf(share, part[width - 1], total), sum = fmaf(share, part[min(column, out.shape[2] - 1)], sum);
    }
    sums[threadIdx.y][threadIdx.x] = sum, totals[threadIdx.y] = total;
    __syncthreads();
    if (threadIdx.y > 0 || column >= out.shape[2]) return;
    EACH(warp, 7) sum += sums[warp + 1][threadIdx.x], total += totals[warp + 1];
    out.set(out.line(line), column, sum / total);
}

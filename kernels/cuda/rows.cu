// Operations that reduce or mix whole rows. A warp takes a row, so sums have one fixed order.

#define EACH_FOUR_COLUMNS for (int column = 4 * lane; column < width; column += 128)

INLINE float dot(const View& a, const float* a_row, const View& b, const float* b_row) {
    const int lane = threadIdx.x, width = a.shape[2];
    float sum = 0.0f;
#pragma unroll 4
    EACH_FOUR_COLUMNS {
        const Four x = a.load(a_row, column), y = b.load(b_row, column);
        EACH_OF_FOUR sum = fmaf(x.at[i], y.at[i], sum);
    }
    return warp_sum(sum);
}

INLINE float inverse_rms(const View& x, const float* row, float epsilon) {
    return 1.0f / sqrtf(dot(x, row, x, row) / x.shape[2] + epsilon);
}

// A row has a thread for every sixteen values, up to a warp. A thread keeps its first sixteen values in registers.
KERNEL normalize(View out, View x, View weight, float epsilon) {
    const u32 line = min(blockIdx.x * blockDim.y + threadIdx.y, x.lines() - 1);
    const int width = x.shape[2], step = 4 * blockDim.x, matrix = line / x.shape[1], row = line % x.shape[1];
    const auto load = [&](const View& view, Four* fours, int first) {
        view.load_all<4>(fours, [&](int) { return view.row(matrix, row); }, [&](int at) { return first + at * step; });
    };
    Four values[4], gains[4];
    float sum = 0.0f;
    for (int first = 4 * threadIdx.x + (width - 1) / (4 * step) * 4 * step; first >= 0; first -= 4 * step) {
        load(x, values, first);
        EACH(at, 4) EACH_OF_FOUR sum = fmaf(values[at].at[i], values[at].at[i], sum);
    }
    for (int other = blockDim.x / 2; other; other /= 2) sum += __shfl_xor_sync(~0u, sum, other);
    const float factor = 1.0f / sqrtf(sum / width + epsilon);
    if (line != blockIdx.x * blockDim.y + threadIdx.y) return;
    for (int first = 4 * threadIdx.x; first < width; first += 4 * step) {
        if (first >= step) load(x, values, first);
        load(weight, gains, first);
        EACH(at, 4) {
            EACH_OF_FOUR values[at].at[i] = values[at].at[i] * factor * gains[at].at[i];
            out.store(out.row(matrix, row), first + at * step, values[at]);
        }
    }
}

KERNEL reduce(float* out, View x, int is_energy) {
    TAKE_ROW(x);
    const float* values = x.line(line);
    float result = 0.0f;
    if (is_energy) {
        result = dot(x, values, x, values);
    } else {
        EACH_FOUR_COLUMNS {
            const Four value = x.load(values, column);
            EACH_OF_FOUR result = fmaxf(result, fabsf(value.at[i]));
        }
        result = warp_max(result);
    }
    if (lane == 0) out[line] = result;
}

KERNEL mix_depths(View out, const View* sources, int count, View query, float epsilon) {
    extern __shared__ float shared[];
    TAKE_ROW(out);
    float *scores = shared + threadIdx.y * count, top = -INFINITE, total = 0.0f;
    for (int index = 0; index < count; index++) {
        const View source = sources[index];
        const float* values = source.line(line);
        const float score = dot(source, values, query, query.data) * inverse_rms(source, values, epsilon);
        if (lane == 0) scores[index] = score;
        top = fmaxf(top, score);
    }
    __syncwarp();
    for (int index = 0; index < count; index++) total += expf(scores[index] - top);
    EACH_FOUR_COLUMNS {
        Four sum = {};
        for (int index = 0; index < count; index++) {
            const Four value = sources[index].load(sources[index].line(line), column);
            const float share = expf(scores[index] - top) / total;
            EACH_OF_FOUR sum.at[i] = fmaf(value.at[i], share, sum.at[i]);
        }
        out.store(out.line(line), column, sum);
    }
}

// Each `group` rows of a matrix are the query heads of one position, counted from `first_position`.
KERNEL causal_softmax(View scores, int first_position, int group) {
    TAKE_ROW(scores);
    float* values = scores.line(line);
    const int seen = first_position + line % scores.shape[1] / group + 1;
    float top = -3e38f, total = 0.0f;
#pragma unroll 4
    EACH_FOUR_COLUMNS {
        const Four value = scores.load(values, column);
        const float before = top;
        EACH_OF_FOUR if (column + i < seen) top = fmaxf(top, value.at[i]);
        total *= __expf(before - top);
        EACH_OF_FOUR if (column + i < seen) total += __expf(value.at[i] - top);
    }
    const float overall = warp_max(top), factor = 1.0f / warp_sum(total * __expf(top - overall));
#pragma unroll 4
    EACH_FOUR_COLUMNS {
        Four value = scores.load(values, column);
        EACH_OF_FOUR value.at[i] = column + i < seen ? __expf(value.at[i] - overall) * factor : 0.0f;
        scores.store(values, column, value);
    }
}

struct Divergence {
    float kl, log_probability[2];
    int top[2];
};

KERNEL compare(Divergence* out, View first, View second, const u32* targets) {
    TAKE_ROW(first);
    const float* logits[2] = {first.line(line), second.line(line)};
    Divergence result;
    float tops[2];
    for (int side = 0; side < 2; side++) tops[side] = warp_argmax(logits[side], width, result.top[side]);
    // A small KL is the difference of two logarithms, so the sums need more than single precision.
    double sums[3] = {};
#pragma unroll 4
    for (int column = lane; column < width; column += 32) {
        const float a = logits[0][column] - tops[0], b = logits[1][column] - tops[1], odds = expf(a);
        sums[0] += odds, sums[1] += expf(b), sums[2] += odds * (a - b);
    }
    for (int step = 16; step; step /= 2) {
        for (int i = 0; i < 3; i++) sums[i] += __shfl_xor_sync(~0u, sums[i], step);
    }
    for (int side = 0; side < 2; side++) {
        result.log_probability[side] = logits[side][targets[line]] - tops[side] - logf(sums[side]);
    }
    result.kl = sums[2] / sums[0] + log(sums[1] / sums[0]);
    if (lane == 0) out[line] = result;
}

// A block takes a row, since a vocabulary is long. A row that is not finite gets no place.
KERNEL __launch_bounds__(1024) find_largest(u32* out, View x) {
    __shared__ float tops[32];
    __shared__ u32 places[32];
    const float* values = x.line(blockIdx.x);
    float top = -INFINITE, poison = 0.0f;
    u32 place = ~0u;
#pragma unroll 8
    for (int column = threadIdx.y * 32 + threadIdx.x; column < x.shape[2]; column += 1024) {
        poison += values[column] * 0.0f;
        if (values[column] > top) top = values[column], place = column;
    }
    const auto join = [&] {
        const float overall = warp_max(top);
        place = __reduce_min_sync(~0u, top == overall ? place : ~0u), top = overall;
    };
    join();
    tops[threadIdx.y] = top, places[threadIdx.y] = place;
    const bool is_spoiled = __syncthreads_or(poison != 0.0f);
    top = tops[threadIdx.x], place = places[threadIdx.x];
    join();
    if (threadIdx.x + threadIdx.y == 0) out[blockIdx.x] = is_spoiled ? ~0u : place;
}

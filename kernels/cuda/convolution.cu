// A causal depthwise convolution with TAPS weights, then SiLU.

// A thread takes four channels through a run of tokens. Only the first run reads the past, so it may also replace it.
#define RUN (TAPS > 8 ? TAPS : 8)

KERNEL __launch_bounds__(256, 2) convolve(View out, View x, View taps, BATCH pasts) {
    const int length = x.shape[1], runs = (length + RUN - 1) / RUN, line = blockIdx.x * blockDim.y + threadIdx.y;
    const int column = 4 * (blockIdx.y * blockDim.x + threadIdx.x), sequence = line / runs, first = line % runs * RUN;
    if (sequence >= x.shape[0] || column >= x.shape[2]) return;
    const View past = pasts[pasts.first.data ? sequence : 0];
    const auto input = [&](int token) {
        if (token >= 0) return x.load(x.row(sequence, token), column);
        return past.data ? past.load(past.row(0, TAPS - 1 + token), column) : Four{};
    };
    Four inputs[RUN + TAPS - 1], weights[TAPS + 1];
    const auto own_column = [&](int) { return column; };
    taps.load_all<TAPS + 1>(weights, [&](int tap) { return taps.row(0, tap); }, own_column);
    x.load_all<RUN + TAPS - 1>(inputs, [&](int at) { return x.row(sequence, max(0, min(first + at - (TAPS - 1), length - 1))); }, own_column);
    if (first == 0) EACH(at, TAPS - 1) inputs[at] = input(at - (TAPS - 1));
    EACH(at, RUN) if (first + at < length) {
        Four sum = weights[0];
        EACH(tap, TAPS) EACH_OF_FOUR sum.at[i] = fmaf(inputs[at + tap].at[i], weights[tap + 1].at[i], sum.at[i]);
        EACH_OF_FOUR sum.at[i] *= sigmoid(sum.at[i]);
        out.store(out.row(sequence, first + at), column, sum);
    }
    if (past.data && first == 0) {
        for (int at = 0; at < TAPS - 1; at++) past.store(past.row(0, at), column, input(length - (TAPS - 1) + at));
    }
}

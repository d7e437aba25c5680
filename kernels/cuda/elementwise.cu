// Operations in which each result needs only a few inputs.

enum Function { TIMES, SIGMOID, SILU, TANH, SOFTPLUS };
enum Update { ASSIGN, ADD, MULTIPLY };
enum Activation { SWIGLU, SITU, RELU_SQUARED };

INLINE float apply(int function, float a, float b, float x) {
    switch (function) {
        case TIMES: return x * a;
        case SIGMOID: return sigmoid(x) * a;
        case SILU: return x * sigmoid(x);
        case TANH: return tanhf(x);
        default: return fminf(b, fmaxf(a, fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x)))));
    }
}

KERNEL update(View out, View operand, int how, int function, float a, float b) {
    TAKE_FOUR(out);
    Four values = operand.load(operand.row(matrix, row), column);
    EACH_OF_FOUR values.at[i] = apply(function, a, b, values.at[i]);
    if (how != ASSIGN) {
        const Four before = out.load(out.row(matrix, row), column);
        EACH_OF_FOUR values.at[i] = how == ADD ? before.at[i] + values.at[i] : before.at[i] * values.at[i];
    }
    out.store(out.row(matrix, row), column, values);
}

// An `up_cap` of zero means none.
KERNEL activate(View out, View gates, View ups, int activation, float gate_cap, float up_cap) {
    TAKE_FOUR(out);
    const Four gate = gates.load(gates.row(matrix, row), column);
    Four up = ups.load(ups.row(matrix, row), column);
    EACH_OF_FOUR {
        const float g = gate.at[i], u = up_cap > 0.0f ? up_cap * tanhf(up.at[i] / up_cap) : up.at[i];
        if (activation == RELU_SQUARED) up.at[i] = g < 0.0f ? 0.0f : g * g;
        else up.at[i] = (activation == SITU ? gate_cap * tanhf(g / gate_cap) : g) * sigmoid(g) * u;
    }
    out.store(out.row(matrix, row), column, up);
}

KERNEL rotate(View first, View second, View cosines, View sines) {
    TAKE_FOUR(first);
    const int position = matrix % cosines.shape[1];
    const Four cosine = cosines.load(cosines.row(0, position), column), sine = sines.load(sines.row(0, position), column);
    const Four a = first.load(first.row(matrix, row), column), b = second.load(second.row(matrix, row), column);
    Four low, high;
    EACH_OF_FOUR {
        low.at[i] = a.at[i] * cosine.at[i] - b.at[i] * sine.at[i];
        high.at[i] = b.at[i] * cosine.at[i] + a.at[i] * sine.at[i];
    }
    first.store(first.row(matrix, row), column, low);
    second.store(second.row(matrix, row), column, high);
}

KERNEL gather(View out, View x, const u32* rows, const u32* columns, const float* factors) {
    TAKE_FOUR(out);
    const float *source = x.row(matrix, rows ? rows[line] : row), factor = factors ? factors[line] : 1.0f;
    const int width = out.shape[2];
    Four values;
    if (!columns) values = x.load(source, column);
    else EACH_OF_FOUR values.at[i] = x.get(source, columns[(i64)matrix * width + min(column + i, width - 1)]);
    EACH_OF_FOUR values.at[i] *= factor;
    out.store(out.row(matrix, row), column, values);
}

// Each matrix of `x` goes to its own sequence's view.
KERNEL scatter(BATCH targets, View x) {
    TAKE_FOUR(x);
    const View out = targets[matrix];
    out.store(out.row(0, row), column, x.load(x.row(matrix, row), column));
}

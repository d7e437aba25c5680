// The Cholesky factor of a tile and its inverse. One block of 16 × 16 threads takes a matrix.

#define TILE 64

KERNEL factor_tile(View x, View factor, View inverse) {
    __shared__ float lower[TILE][TILE + 1], inverted[TILE][TILE + 1];
    const int matrix = blockIdx.x, size = x.shape[2], across = threadIdx.x, down = threadIdx.y;
    for (int row = down; row < size; row += 16) {
        for (int column = across; column < size; column += 16) {
            lower[row][column] = x.row(matrix, row)[column], inverted[row][column] = row == column;
        }
    }
    // Elimination without scaling leaves the pivots on the diagonal and the unit factor's inverse beside it.
    for (int pivot = 0; pivot < size; pivot++) {
        __syncthreads();
        const float reciprocal = 1.0f / lower[pivot][pivot];
        for (int row = pivot + 1 + down; row < size; row += 16) {
            const float share = lower[row][pivot] * reciprocal;
            for (int column = across; column <= row; column += 16) {
                if (column > pivot) lower[row][column] -= share * lower[column][pivot];
                else inverted[row][column] -= share * inverted[pivot][column];
            }
        }
    }
    __syncthreads();
    const auto scale = [&](int at) { return lower[at][at] > 0.0f ? 1.0f / sqrtf(lower[at][at]) : NOT_A_NUMBER; };
    for (int row = down; row < size; row += 16) {
        for (int column = across; column < size; column += 16) {
            factor.row(matrix, row)[column] = column <= row ? lower[row][column] * scale(column) : 0.0f;
            inverse.row(matrix, row)[column] = inverted[row][column] * scale(row);
        }
    }
}

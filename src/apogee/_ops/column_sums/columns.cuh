#pragma once
#include "_runtime/common.cuh"

// A block adds up the rows of [count, width] in its COLUMNS columns. `store(column, total)` gets each result.
template <int THREADS, int COLUMNS, class Real, class Store>
DEVICE void add_up_columns(const Real* partials, int count, int64 width, unsigned block, Store store) {
  constexpr int LANES = THREADS / COLUMNS;
  const int64 column = (int64)block * COLUMNS + threadIdx.x % COLUMNS;
  if (column >= width) count = 0;
  Real total = 0;
  _Pragma("unroll 16") for (int row = threadIdx.x / COLUMNS; row < count; row += LANES) {
    total += __ldg(partials + column + row * width);
  }
  __shared__ Real totals[THREADS];
  totals[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x >= COLUMNS || column >= width) return;
  UNROLLED for (int lane = 1; lane < LANES; ++lane) total += totals[lane * COLUMNS + threadIdx.x];
  store(column, total);
}

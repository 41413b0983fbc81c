#include "_runtime/common.cuh"
#include "variant.cuh"

constexpr int THREADS = 256, LANES = THREADS / COLUMNS;

struct Arguments {
  const Real* partials;
  First* first;
  Second* second;
  int64 count, width;
};

KERNEL(THREADS) add_up(const Arguments a) {
  const unsigned blocks = (a.width + COLUMNS - 1) / COLUMNS, set = blockIdx.x >= blocks;
  const int64 column = (int64)(blockIdx.x - set * blocks) * COLUMNS + threadIdx.x % COLUMNS;
  const Real* partials = a.partials + set * a.count * a.width + column;
  const int count = column < a.width ? a.count : 0;
  Real total = 0;
  _Pragma("unroll 16") for (int row = threadIdx.x / COLUMNS; row < count; row += LANES) {
    total += __ldg(partials + row * a.width);
  }
  __shared__ Real totals[THREADS];
  totals[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x >= COLUMNS || column >= a.width) return;
  UNROLLED for (int lane = 1; lane < LANES; ++lane) total += totals[lane * COLUMNS + threadIdx.x];
  if (set) a.second[column] = narrow<Second>(total);
  else a.first[column] = narrow<First>(total);
}

#include "_ops/column_sums/columns.cuh"
#include "variant.cuh"

constexpr int THREADS = 256;

struct Arguments {
  const Real* partials;
  First* first;
  Second* second;
  int64 count, width;
};

KERNEL(THREADS) add_up(const Arguments a) {
  const unsigned blocks = (a.width + COLUMNS - 1) / COLUMNS, set = blockIdx.x >= blocks;
  const unsigned block = blockIdx.x - set * blocks;
  const Real* partials = a.partials + set * a.count * a.width;
  add_up_columns<THREADS, COLUMNS>(partials, a.count, a.width, block, [&](int64 column, Real total) {
    if (set) a.second[column] = narrow<Second>(total);
    else a.first[column] = narrow<First>(total);
  });
}

// The one multi-tensor kernel, with its two helpers. A block takes `span` tiles of one row.
#include "_multi_tensor/job.cuh"
#include "variant.cuh"

constexpr int STRIDE = THREADS * WIDTH, TILE = STRIDE * UNROLL;
constexpr int HELPER_THREADS = 128;

// Once for each row, in double precision: bias corrections, clipping factors, step counts.
KERNEL(HELPER_THREADS) prepare_rows(const Arguments arguments) {
  const int entry = blockIdx.x * HELPER_THREADS + threadIdx.x;
  if (entry < arguments.count) prepare(arguments, entry, arguments.table[2 * arguments.count + 1 + entry], 0);
}

// The last row that starts at or before this block. The guide leaves few to search.
DEVICE int find_entry(const Arguments& arguments) {
  const int64* guide = arguments.table + 3 * arguments.count + 1 + (blockIdx.x >> arguments.guide_shift);
  int entry = __ldg(guide), last = __ldg(guide + 1);
  while (entry < last) {
    const int middle = (entry + last + 1) / 2;
    if (__ldg(arguments.table + middle) <= blockIdx.x) entry = middle;
    else last = middle - 1;
  }
  return entry;
}

KERNEL(THREADS) map(const Arguments arguments) {
  if (ROWS_SKIP_ALIKE && Job(arguments, 0, 0).skipped) return;
  const int entry = find_entry(arguments);
  const int64* sizes = arguments.table + arguments.count + 1;
  const Job job(arguments, entry, __ldg(sizes + arguments.count + entry));
  int64 start = (blockIdx.x - __ldg(arguments.table + entry)) * arguments.span * TILE;
  const int64 beyond = start + (int64)arguments.span * TILE, size = __ldg(sizes + entry);
  const int64 stop = beyond < size ? beyond : size;
  const int lane_start = threadIdx.x * WIDTH;
  Real totals[TOTALS + 1] = {};

  if (!job.skipped) {
    for (; job.aligned && start + TILE <= stop; start += TILE) {
      Job::Loaded loaded[UNROLL];
      UNROLLED for (int part = 0; part < UNROLL; ++part) {
        job.load(Place<WIDTH, false>{start + part * STRIDE + lane_start}, loaded[part]);
      }
      UNROLLED for (int part = 0; part < UNROLL; ++part) {
        job.apply(Place<WIDTH, false>{start + part * STRIDE + lane_start}, loaded[part], totals);
      }
    }
    ROLLED for (; start < stop; start += STRIDE) {
      const Place<WIDTH, true> place{start + lane_start, (int)(stop - start) - lane_start};
      Job::Loaded loaded;
      job.load(place, loaded);
      job.apply(place, loaded, totals);
    }
  }

  UNROLLED for (int set = 0; set != TOTALS; ++set) {
    const Real total = block_fold<Fold, THREADS>(totals[set]);
    if (threadIdx.x == 0) arguments.partials[(int64)set * arguments.blocks + blockIdx.x] = total;
  }
}

// A block for each row and set of totals. No atomics, so that the results repeat bit for bit.
KERNEL(HELPER_THREADS) fold_rows(const Arguments arguments) {
  const int entry = blockIdx.x % arguments.count, set = blockIdx.x / arguments.count;
  const Real* partials = arguments.partials + (int64)set * arguments.blocks;
  const int first = arguments.table[entry], beyond = arguments.table[entry + 1];
  const int64 place = (int64)set * arguments.totals_stride + arguments.table[2 * arguments.count + 1 + entry];
  Real total = 0;
  _Pragma("unroll 8") for (int block = first + threadIdx.x; block < beyond; block += HELPER_THREADS) {
    total = Fold::of(total, partials[block]);
  }
  total = block_fold<Fold, HELPER_THREADS>(total);
  if (threadIdx.x != 0) return;
  if (arguments.totals_are_double) ((double*)arguments.totals)[place] = total;
  else ((float*)arguments.totals)[place] = total;
}

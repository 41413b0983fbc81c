// What kernels share in which a team of threads works on a row. A team is a whole block, or a part of a warp.
#pragma once
#include "_runtime/common.cuh"

// Each thread gets its team's result for each value, in a fixed order. Successive calls must alternate `turn`.
template <class Fold, int TEAM, int COUNT, class Real>
DEVICE void team_fold(Real (&values)[COUNT], int turn) {
  constexpr int WARPS = (TEAM + WARP - 1) / WARP;
  UNROLLED for (int distance = (TEAM < WARP ? TEAM : WARP) / 2; distance > 0; distance /= 2) {
    UNROLLED for (int i = 0; i < COUNT; ++i) {
      values[i] = Fold::of(values[i], __shfl_xor_sync(ALL_LANES, values[i], distance));
    }
  }
  if (WARPS > 1) {
    __shared__ Real of_warps[2][COUNT][WARPS];  // two, so that one barrier is enough
    if (threadIdx.x % WARP == 0) UNROLLED for (int i = 0; i < COUNT; ++i) {
      of_warps[turn & 1][i][threadIdx.x / WARP] = values[i];
    }
    __syncthreads();
    UNROLLED for (int i = 0; i < COUNT; ++i) {
      const Real* results = of_warps[turn & 1][i];
      if (WARPS <= 4 || WARPS & (WARPS - 1)) {
        values[i] = results[0];
        UNROLLED for (int warp = 1; warp < WARPS; ++warp) values[i] = Fold::of(values[i], results[warp]);
      } else {
        values[i] = results[threadIdx.x % WARPS];
        UNROLLED for (int distance = WARPS / 2; distance > 0; distance /= 2) {
          values[i] = Fold::of(values[i], __shfl_xor_sync(ALL_LANES, values[i], distance));
        }
      }
    }
  }
}

// A thread's columns of a row that is cut into slices: PARTS runs of VECTOR elements, a team's width apart.
template <int TEAM, int PARTS, int VECTOR>
struct Columns {
  static constexpr int SLICE = TEAM * PARTS * VECTOR;
  int64 first;  // of this thread
  int left;     // from there to the row's end, or at least to the slice's

  DEVICE Columns(int64 slice, int64 width, unsigned thread = threadIdx.x)
      : first(slice * SLICE + thread % TEAM * VECTOR) {
    left = width - first < SLICE ? width - first : SLICE;
  }
  static DEVICE int offset(int part) { return part * TEAM * VECTOR; }
  DEVICE bool holds(int part) const { return offset(part) < left; }
};

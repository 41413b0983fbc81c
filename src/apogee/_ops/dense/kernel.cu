// An activation's gradient, and on the way its sums over the rows, which are the bias's gradient.
// A block has a strip of columns and every n-th tile of rows. If it has them all, no second launch must add up.
#include "_runtime/common.cuh"
#include "variant.cuh"

#define EACH UNROLLED for (int i = 0; i < VECTOR; ++i)

enum { RELU = 1, SIGMOID, GELU };
constexpr int DOWN = THREADS / ACROSS, STRIP = ACROSS * VECTOR, WARPS = THREADS / WARP;

struct Arguments {
  const T *grad, *kept;  // `kept` is GELU's input, or the others' output
  T *out, *dbias;        // `out` may be `grad`
  Real* partials;        // [worker, column], if there are several workers
  int64 rows, width, workers;
  double gelu_linear, gelu_cubic;
};

DEVICE Real gradient(Real grad, Real kept, Real linear, Real cubic) {
  if (ACTIVATION == RELU) return kept <= 0 ? 0 : grad;
  if (ACTIVATION == SIGMOID) return grad * (1 - kept) * kept;
  const Real curve = cubic * kept * kept, gate = logistic(kept * (linear + curve));
  return grad * gate * (1 + kept * (1 - gate) * (linear + 3 * curve));
}

PACKED_KERNEL(THREADS, RESIDENT) differentiate(const Arguments a) {
  const unsigned strips = (a.width + STRIP - 1) / STRIP, worker = blockIdx.x / strips;
  const int64 first = (int64)(blockIdx.x % strips) * STRIP, column = first + threadIdx.x % ACROSS * VECTOR;
  const int64 end = column < a.width ? a.rows * a.width : 0, stride = DOWN * a.width;
  const Real linear = a.gelu_linear, cubic = a.gelu_cubic;
  Real sums[VECTOR] = {};

  int64 at = ((int64)worker * DEPTH * DOWN + threadIdx.x / ACROSS) * a.width + column;
  ROLLED for (; at < end; at += a.workers * DEPTH * stride) {
    Chunk<T, VECTOR> grad[DEPTH], kept[DEPTH];
    UNROLLED for (int k = 0; k < DEPTH; ++k) if (at + k * stride < end) {
      grad[k].load(a.grad + at + k * stride), kept[k].read(a.kept + at + k * stride);
    }
    UNROLLED for (int k = 0; k < DEPTH; ++k) if (at + k * stride < end) {
      Real values[VECTOR], others[VECTOR];
      widen_into(values, grad[k]), widen_into(others, kept[k]);
      EACH sums[i] += values[i] = gradient(values[i], others[i], linear, cubic);
      store_narrowed(a.out + at + k * stride, values);
    }
  }

  UNROLLED for (int distance = ACROSS; distance < WARP; distance *= 2) {
    EACH sums[i] += __shfl_xor_sync(ALL_LANES, sums[i], distance);
  }
  __shared__ Real of_warps[WARPS][STRIP];
  if (threadIdx.x % WARP < ACROSS) EACH of_warps[threadIdx.x / WARP][threadIdx.x % WARP * VECTOR + i] = sums[i];
  __syncthreads();
  if (threadIdx.x >= STRIP || first + threadIdx.x >= a.width) return;
  Real total = 0;
  UNROLLED for (int warp = 0; warp < WARPS; ++warp) total += of_warps[warp][threadIdx.x];
  if (a.partials) a.partials[worker * a.width + first + threadIdx.x] = total;
  else a.dbias[first + threadIdx.x] = narrow<T>(total);
}

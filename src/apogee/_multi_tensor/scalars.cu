// A job without rows. If one of its tensors is Summed, `count` is that one's length.
#include "_multi_tensor/job.cuh"
#include "variant.cuh"

constexpr int HELPER_THREADS = 128;

KERNEL(HELPER_THREADS) compute(const Arguments arguments) {
  const Term* terms = (const Term*)arguments.table;
  double sum = 0;
  _Pragma("unroll 8") for (int i = threadIdx.x; i < arguments.count; i += HELPER_THREADS) sum += terms[i];
  sum = block_fold<Sum, HELPER_THREADS>(sum);
  if (threadIdx.x == 0) prepare(arguments, 0, 0, sum);
}

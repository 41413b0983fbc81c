// Known answers from the shared header, asked before the first use of a card. `one` hides them from the compiler.
#include "_runtime/common.cuh"

extern "C" {
__device__ float answers[8];
}
struct alignas(16) Scratch {
  float floats[WARP][4];
  float16 halves[WARP][4];
};
__device__ Scratch scratch;

struct Arguments {
  float one;
};

KERNEL(WARP) probe(const Arguments arguments) {
  const float one = arguments.one;
  Chunk<float, 4> wide;
  Chunk<float16, 4> small;
  for (int i = 0; i < 4; ++i) {
    wide.items[i] = one * (4 * threadIdx.x + i);
    small.items[i] = narrow<float16>(wide.items[i]);
  }
  wide.store(scratch.floats[threadIdx.x]);
  small.store(scratch.halves[threadIdx.x]);
  __threadfence_block();
  __syncthreads();
  wide.load(scratch.floats[WARP - 1 - threadIdx.x]);
  small.load(scratch.halves[WARP - 1 - threadIdx.x]);
  const float sum = block_fold<Sum, WARP>(wide.items[0] + wide.items[1] + wide.items[2] + wide.items[3]);
  const float largest = block_fold<Largest, WARP>(widen<float>(small.items[3]));
  if (threadIdx.x != 0) return;
  answers[0] = sum;  // of 0 to 127
  answers[1] = largest;
  answers[2] = widen<float>(narrow<float16>(2049 * one));  // ties go to the even neighbour
  answers[3] = widen<float>(narrow<float16>(2051 * one));
  answers[4] = widen<float>(narrow<bfloat16>(257 * one));
  answers[5] = widen<float>(narrow<bfloat16>(259 * one));
  answers[6] = widen<float>(narrow<float16>(quotient(3 * one, 4 * one)));  // rounded, as these two are approximate
  answers[7] = widen<float>(narrow<float16>(root(144 * one)));
}

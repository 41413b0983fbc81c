// Rotary embedding of one or two tensors. A thread turns the same features of up to HEADS heads that share a position.
#include "_runtime/common.cuh"
#include "variant.cuh"

#define EACH UNROLLED for (int i = 0; i < VECTOR; ++i)
#define EACH_HEAD UNROLLED for (int k = 0; k < HEADS; ++k) if (head + k * HEAD_LANES < tensor.heads)

constexpr int THREADS = 128;
constexpr int TURNING = PARTS * HALF / VECTOR, LANES = TURNING + (FEATURES - 2 * PARTS * HALF) / VECTOR;

struct Tensor {
  int64 heads, strides[3], out_strides[3];  // of the two dimensions that pick the position, and of the heads
};

struct Arguments {
  const T *first, *second;
  T *first_out, *second_out;
  const Table *cos, *sin;
  const Bound* bounds;
  Tensor of_first, of_second;
  int64 outer, inner, first_groups, groups, cos_strides[2], sin_strides[2], positions, bound_count;
};

// The token's position in its sequence, or -1 if it is in none.
DEVICE int64 packed_position(const Arguments& a, int64 token) {
  int low = 0, high = a.bound_count - 1;
  if (token < a.bounds[low] || token >= a.bounds[high]) return -1;
  ROLLED while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (a.bounds[middle] <= token) low = middle;
    else high = middle;
  }
  return token - a.bounds[low];
}

KERNEL(THREADS) rotate(const Arguments a) {
  const Counter thread = (Counter)blockIdx.x * THREADS + threadIdx.x, team = thread / (LANES * HEAD_LANES);
  const Counter place = team / (Counter)a.groups;
  const int64 outer = place / (Counter)a.inner, inner = place % (Counter)a.inner;
  if (outer >= a.outer) return;
  const int lane = thread % LANES, group = team % (Counter)a.groups;
  const bool is_first = group < a.first_groups;
  const Tensor tensor = is_first ? a.of_first : a.of_second;
  const int64 head = (is_first ? group : group - a.first_groups) * HEADS * HEAD_LANES + thread / LANES % HEAD_LANES;
  const int column = (lane < TURNING ? lane + lane / (HALF / VECTOR) * (HALF / VECTOR) : lane + TURNING) * VECTOR;
  const T* from = (is_first ? a.first : a.second) + column;
  T* to = (is_first ? a.first_out : a.second_out) + column;
  from += outer * tensor.strides[0] + inner * tensor.strides[1] + head * tensor.strides[2];
  to += outer * tensor.out_strides[0] + inner * tensor.out_strides[1] + head * tensor.out_strides[2];

  Chunk<T, VECTOR> halves[HEADS][2];
  EACH_HEAD {
    halves[k][0].read(from + k * HEAD_LANES * tensor.strides[2]);
    if (lane < TURNING) halves[k][1].read(from + k * HEAD_LANES * tensor.strides[2] + HALF);
  }
  const int64 position = PACKED ? packed_position(a, outer) : outer;
  if (lane < TURNING && position >= 0) {
    const bool is_listed = !PACKED || position < a.positions;
    const int64 row = is_listed ? position : 0;
    Chunk<Table, VECTOR> cos[2], sin[2];
    UNROLLED for (int half = 0; half < 2; ++half) {
      cos[half].read(a.cos + row * a.cos_strides[0] + inner * a.cos_strides[1] + column + half * HALF);
      sin[half].read(a.sin + row * a.sin_strides[0] + inner * a.sin_strides[1] + column + half * HALF);
    }
    EACH_HEAD {
      Real turned[2][VECTOR];
      EACH {
        const Real u = is_listed ? widen<Real>(halves[k][0], i) : not_a_number<Real>();
        const Real v = widen<Real>(halves[k][1], i);
        turned[0][i] = u * widen<Real>(cos[0], i) + widen<Real>(sin[ADJOINT], i) * (ADJOINT ? v : -v);
        turned[1][i] = v * widen<Real>(cos[1], i) + widen<Real>(sin[!ADJOINT], i) * (ADJOINT ? -u : u);
      }
      narrow_into(halves[k][0], turned[0]), narrow_into(halves[k][1], turned[1]);
    }
  }
  EACH_HEAD {
    halves[k][0].store(to + k * HEAD_LANES * tensor.out_strides[2]);
    if (lane < TURNING) halves[k][1].store(to + k * HEAD_LANES * tensor.out_strides[2] + HALF);
  }
}

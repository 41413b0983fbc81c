// activation(gate) * up, or with BACKWARD its gradients. reference.py explains the formulas.
#include "_runtime/common.cuh"
#include "variant.cuh"

#define EACH_PART UNROLLED for (int part = 0; part < PARTS; ++part) if (first + part * THREADS < a.count)

enum { SILU, GELU, GELU_TANH };

struct Arguments {
  const T *gate, *up, *dy;
  T *y, *dgate, *dup;
  int64 count, chunks;  // of VECTOR elements: in all, and in a row
  int64 gate_stride, up_stride, dy_stride, gradient_stride, up_offset;
};

struct Activation {
  Real share, rise;

  DEVICE Activation(Real x) {
    const Real linear = 1.5957691216057308, cubic = 0.07135481627260025;
    if (ACTIVATION == GELU) {
      share = (Real)0.5 + (Real)0.5 * erf(x * (Real)0.7071067811865476);
      rise = exponential(x * x * (Real)-0.5) * (Real)0.3989422804014327;
    } else {
      share = logistic(ACTIVATION == SILU ? x : x * (linear + cubic * x * x));
      rise = share * (1 - share) * (ACTIVATION == SILU ? 1 : linear + 3 * cubic * x * x);
    }
  }
};

DEVICE int64 offset(const Arguments& a, Counter chunk, int64 stride) {
  if (!HAS_ROWS) return (int64)chunk * VECTOR;
  return chunk / (Counter)a.chunks * stride + (int64)(chunk % (Counter)a.chunks) * VECTOR;
}

KERNEL(THREADS) gated(const Arguments a) {
  const Counter first = (Counter)blockIdx.x * (THREADS * PARTS) + threadIdx.x;
  Chunk<T, VECTOR> gate[PARTS], up[PARTS], dy[PARTS];
  EACH_PART {
    gate[part].read(a.gate + offset(a, first + part * THREADS, a.gate_stride));
    up[part].read(a.up + a.up_offset + offset(a, first + part * THREADS, a.up_stride));
    if (BACKWARD) dy[part].read(a.dy + offset(a, first + part * THREADS, a.dy_stride));
  }
  EACH_PART {
    Real y[VECTOR], dgate[VECTOR], dup[VECTOR];
    UNROLLED for (int i = 0; i < VECTOR; ++i) {
      const Real x = widen<Real>(gate[part], i), factor = widen<Real>(up[part], i);
      const Real grad = BACKWARD ? widen<Real>(dy[part], i) : 0;
      const Activation at(x);
      y[i] = x * at.share * factor;
      dgate[i] = (at.share + x * at.rise) * factor * grad;
      dup[i] = x * at.share * grad;
    }
    if (STORES_OUTPUT) store_narrowed(a.y + (int64)(first + part * THREADS) * VECTOR, y);
    if (BACKWARD) {
      store_narrowed(a.dgate + offset(a, first + part * THREADS, a.gradient_stride), dgate);
      store_narrowed(a.dup + a.up_offset + offset(a, first + part * THREADS, a.gradient_stride), dup);
    }
  }
}

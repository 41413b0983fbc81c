// Softmax in one read and one write. Chunks that causality hides are not read.
#include "_ops/softmax/keys.cuh"

struct Arguments {
  const T* scores;
  const unsigned char* mask;
  T* probabilities;
  int64 rows, keys;
  Divisor queries, mask_sizes[2];  // the innermost first
  int64 mask_strides[3];
  double rate;
};

DEVICE const unsigned char* mask_row(const Arguments& a, Counter row) {
  const Divisor &inner = a.mask_sizes[0], &middle = a.mask_sizes[1];
  return a.mask + inner.remainder(row) * a.mask_strides[0] + middle.remainder(inner.quotient(row)) * a.mask_strides[1] +
         middle.quotient(inner.quotient(row)) * a.mask_strides[2];
}

// For a row with a NaN, or with no mass to divide by. Its hidden keys still get 0.
DEVICE void write_undefined(T* out, const unsigned char* mask, const Keys& keys) {
  ROLLED for (int first = threadIdx.x % TEAM * VECTOR; first < keys.written; first += TEAM * VECTOR) {
    Flags hides = {};
    if (MASKED) hides.read(mask + first);
    Real results[VECTOR];
    UNROLLED for (int i = 0; i < VECTOR; ++i) {
      results[i] = hides.items[i] || first + i >= keys.seen ? 0 : not_a_number<Real>();
    }
    store_narrowed(out + first, results);
  }
}

KERNEL(THREADS) softmax(const Arguments a) {
  const Keys keys(a.rows, a.queries, a.keys);
  const unsigned char* mask = MASKED ? mask_row(a, keys.row) : nullptr;
  Weights<MASKED, CAUSAL, SIGN> weights(a.scores + keys.start, mask, keys.seen, a.rate);
  weights.measure();
  T* out = a.probabilities + keys.start;
  if (!(weights.mass > 0)) return write_undefined(out, mask, keys);
  const Real factor = reciprocal(weights.mass);
  ROLLED for (int index = 0; index < slices_of(keys.written); ++index) {
    const Slice seen(index, keys.seen), written(index, keys.written);
    if (LOOPS) weights.read(seen), weights.weigh(seen);
    UNROLLED for (int part = 0; part < PARTS; ++part) {
      T* to = out + seen.first + seen.offset(part);
      if (seen.holds(part)) {
        UNROLLED for (int i = 0; i < VECTOR; ++i) weights.values[part][i] *= factor;
        store_narrowed(to, weights.values[part]);
      } else if (CAUSAL && written.holds(part)) {
        Chunk<T, VECTOR>().store(to);
      }
    }
  }
}

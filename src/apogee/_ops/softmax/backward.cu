// scale * p * (dy - sum(p * dy)), for the probabilities p. Chunks that causality hides are not read.
#include "_ops/softmax/keys.cuh"

struct Arguments {
  const Grad* grad;
  const T* probabilities;
  Grad* slopes;
  int64 rows, keys;
  Divisor queries;
  double scale;
};

// They stay packed, which halves their registers in 16 bits.
struct Terms {
  Chunk<Grad, VECTOR> grads[PARTS];
  Chunk<T, VECTOR> probabilities[PARTS];

  DEVICE void read(const Arguments& a, const Keys& keys, const Slice& slice) {
    read_slice(grads, a.grad + keys.start, slice);
    read_slice(probabilities, a.probabilities + keys.start, slice);
  }
  // p * (dy - mean) for one part, and 0 for hidden keys whatever they hold.
  DEVICE void products(const Slice& slice, int part, Real mean, Real (&results)[VECTOR]) {
    grads[part].repack(), probabilities[part].repack();
    Real p[VECTOR], dy[VECTOR];
    widen_into(p, probabilities[part]), widen_into(dy, grads[part]);
    UNROLLED for (int i = 0; i < VECTOR; ++i) {
      results[i] = slice.offset(part) + (CAUSAL ? i : 0) < slice.left ? p[i] * (dy[i] - mean) : 0;
    }
  }
};

KERNEL(THREADS) softmax_backward(const Arguments a) {
  const Keys keys(a.rows, a.queries, a.keys);
  const Real scale = a.scale;
  Terms terms;
  Real mean[1] = {0}, results[VECTOR];
  ROLLED for (int index = 0; index < slices_of(keys.seen); ++index) {
    const Slice seen(index, keys.seen);
    terms.read(a, keys, seen);
    UNROLLED for (int part = 0; part < PARTS; ++part) {
      terms.products(seen, part, 0, results);
      UNROLLED for (int i = 0; i < VECTOR; ++i) mean[0] += results[i];
    }
  }
  team_fold<Sum, TEAM>(mean, 0);
  ROLLED for (int index = 0; index < slices_of(keys.written); ++index) {
    const Slice seen(index, keys.seen), written(index, keys.written);
    if (LOOPS) terms.read(a, keys, seen);
    UNROLLED for (int part = 0; part < PARTS; ++part) {
      Grad* to = a.slopes + keys.start + seen.first + seen.offset(part);
      if (seen.holds(part)) {
        terms.products(seen, part, mean[0], results);
        UNROLLED for (int i = 0; i < VECTOR; ++i) results[i] *= scale;
        store_narrowed(to, results);
      } else if (CAUSAL && written.holds(part)) {
        Chunk<Grad, VECTOR>().store(to);
      }
    }
  }
}

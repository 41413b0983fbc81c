// Cross entropy in one read of the logits (MEASURES), and its gradient in one read and one write (DIFFERENTIATES).
// With both, the gradient replaces the logits, whose second read comes from the cache.
#include "_ops/rows.cuh"
#include "variant.cuh"

constexpr int VECTOR = 16 / sizeof(Logit), LINE = 128, STEP = THREADS * LOADS;

struct Arguments {
  const Logit* logits;
  const int64* labels;
  Real *losses, *counted, *log_sums;
  const Real *grad, *count;
  Logit* slopes;
  int64 width, stride, slopes_stride, grad_stride, tiles, ignores, ignored;
  double smoothing, scale, cap;
};

// A row of odd width starts at any address. Its body gets wide accesses, and its ends narrow ones.
struct Cut {
  int head, chunks, ends;

  DEVICE Cut(const Logit* row, int width) {
    head = -(uint64)row % LINE / sizeof(Logit);
    if (head > width) head = width;
    chunks = (width - head) / VECTOR, ends = width - chunks * VECTOR;
  }
  DEVICE int end_column(int end) const { return end < head ? end : end + chunks * VECTOR; }
};

// A score is a multiple of its unit: the logit, or under a cap its tanh.
struct Scores {
  Real inner, cap;

  DEVICE Scores(const Arguments& a) : inner(CAPPED ? a.scale / a.cap : a.scale), cap(a.cap) {}
  DEVICE Real of(Real unit) const { return CAPPED ? cap * unit : SCALED ? unit * inner : unit; }

  // The quick tanh is right to 4e-7, though not relative to a small result. Two share a reciprocal, which is scarce.
  template <int COUNT, bool WIDE>
  DEVICE void units_into(Real (&units)[COUNT], const Chunk<Logit, COUNT, WIDE>& logits) const {
    UNROLLED for (int i = 0; i < COUNT; ++i) units[i] = widen<Real>(logits, i);
    if (CAPPED && !QUICK_TANH) UNROLLED for (int i = 0; i < COUNT; ++i) units[i] = tanh(units[i] * inner);
    if (QUICK_TANH) UNROLLED for (int i = 0; i < COUNT; i += 2) {
      const int j = i + 1 < COUNT ? i + 1 : i;
      const Real x = units[i] * (inner * (Real)(2 * LOG2_E)), y = units[j] * (inner * (Real)(2 * LOG2_E));
      const Real p = 1 + two_to_the(-fabs(x)), q = 1 + two_to_the(-fabs(y)), shared = 2 * reciprocal(p * q);
      units[i] = copysign(shared * q - 1, x), units[j] = copysign(shared * p - 1, y);
    }
  }
  DEVICE Real unit(const Logit* logit) const {
    Chunk<Logit, 1, false> one;
    Real units[1];
    one.load(logit);
    units_into(units, one);
    return units[0];
  }
};

// A thread's running maximum, the mass relative to it, and the sum of the scores. A NaN reaches the mass.
// Under the small caps of the quick tanh no mass can overflow or vanish, so there the maximum stays 0.
struct Running {
  Real peak = QUICK_TANH ? 0 : lowest<Real>(), mass = 0, total = 0;

  template <int COUNT, bool WIDE>
  DEVICE void absorb(const Scores& scores, const Chunk<Logit, COUNT, WIDE>& logits) {
    Real values[COUNT], highest = peak;
    scores.units_into(values, logits);
    UNROLLED for (int i = 0; i < COUNT; ++i) highest = fmax(highest, values[i] = scores.of(values[i]));
    if (!QUICK_TANH) mass *= exponential(peak - highest), peak = highest;
    UNROLLED for (int i = 0; i < COUNT; ++i) mass += exponential(values[i] - peak);
    if (SMOOTHS) UNROLLED for (int i = 0; i < COUNT; ++i) total += values[i];
  }
};

struct LogSum {
  Real peak, log_mass;
};

DEVICE LogSum measure(const Arguments& a, const Logit* row, const Scores& scores, Real& mean) {
  const Cut cut(row, a.width);
  Running running;
  ROLLED for (int first = threadIdx.x; first < cut.chunks; first += STEP) {
    Chunk<Logit, VECTOR> chunks[LOADS];
    UNROLLED for (int k = 0; k < LOADS; ++k) {
      if (first + k * THREADS < cut.chunks) chunks[k].load(row + cut.head + (first + k * THREADS) * VECTOR);
    }
    UNROLLED for (int k = 0; k < LOADS; ++k) {
      if (first + k * THREADS < cut.chunks) running.absorb(scores, chunks[k]);
    }
  }
  ROLLED for (int end = threadIdx.x; end < cut.ends; end += THREADS) {
    Chunk<Logit, 1, false> one;
    one.load(row + cut.end_column(end));
    running.absorb(scores, one);
  }
  Real peak[1] = {running.peak};
  team_fold<Largest, THREADS>(peak, 0);
  Real sums[2] = {running.mass * exponential(running.peak - peak[0]), running.total};
  team_fold<Sum, THREADS>(sums, 1);
  mean = sums[1] / a.width;
  return {peak[0], log(sums[0])};
}

struct Slopes {
  Scores scores;
  LogSum sum;
  Real factor, on_label, off_label;
  bool unused;

  DEVICE Real of(Real unit, bool is_label) const {
    Real slope = exponential((scores.of(unit) - sum.peak) - sum.log_mass) - (is_label ? on_label : off_label);
    if (CAPPED) slope *= 1 - unit * unit;
    return slope * factor;
  }
};

// From the row's end to its start, since the cache is likeliest to hold what was read last.
DEVICE void differentiate(const Arguments& a, const Logit* row, Logit* out, const Slopes& slopes, int label, int tile) {
  const Cut cut(out, a.width);
  const int steps = (cut.chunks + STEP - 1) / STEP, tiles = MEASURES ? 1 : a.tiles;
  ROLLED for (int step = MEASURES ? steps - 1 : tile; step >= 0 && step < steps; step += MEASURES ? -1 : tiles) {
    const int first = step * STEP + threadIdx.x;
    Chunk<Logit, VECTOR> chunks[LOADS];
    UNROLLED for (int k = 0; k < LOADS; ++k) {
      const Logit* from = row + cut.head + (first + k * THREADS) * VECTOR;
      if (slopes.unused || first + k * THREADS >= cut.chunks) continue;
      if (ALIGNED_ALIKE) chunks[k].load(from);
      else UNROLLED for (int i = 0; i < VECTOR; ++i) chunks[k].items[i] = from[i];
    }
    UNROLLED for (int k = 0; k < LOADS; ++k) {
      if (first + k * THREADS >= cut.chunks) continue;
      const int column = cut.head + (first + k * THREADS) * VECTOR;
      Chunk<Logit, VECTOR> result = {};
      if (!slopes.unused) {
        Real values[VECTOR];
        slopes.scores.units_into(values, chunks[k]);
        UNROLLED for (int i = 0; i < VECTOR; ++i) values[i] = slopes.of(values[i], label - column == i);
        narrow_into(result, values);
      }
      result.store(out + column);
    }
  }
  ROLLED for (int end = threadIdx.x; tile == 0 && end < cut.ends; end += THREADS) {
    const int column = cut.end_column(end);
    out[column] = narrow<Logit>(slopes.unused ? 0 : slopes.of(slopes.scores.unit(row + column), column == label));
  }
}

PACKED_KERNEL(THREADS, RESIDENT) cross_entropy(const Arguments a) {
  const unsigned tiles = MEASURES ? 1 : a.tiles;
  const int64 index = blockIdx.x / tiles, label = a.labels[index];
  const Logit* row = a.logits + index * a.stride;
  const bool unused = a.ignores && label == a.ignored, is_valid = label >= 0 && label < a.width;
  const Real smoothing = a.smoothing, nan = not_a_number<Real>();
  const Scores scores(a);
  LogSum sum = {0, 0};
  if (MEASURES) {
    const Real chosen = is_valid ? scores.of(scores.unit(row + label)) : nan;
    Real mean = 0;
    if (!unused) sum = measure(a, row, scores, mean);
    const Real loss =
        sum.log_mass + (1 - smoothing) * (sum.peak - chosen) + (SMOOTHS ? smoothing * (sum.peak - mean) : 0);
    if (threadIdx.x == 0) {
      a.losses[index] = unused ? 0 : loss;
      if (a.counted) a.counted[index] = !unused;
      if (a.log_sums) a.log_sums[2 * index] = sum.peak, a.log_sums[2 * index + 1] = sum.log_mass;
    }
  } else {
    sum = {a.log_sums[2 * index], a.log_sums[2 * index + 1]};
  }
  if (DIFFERENTIATES) {
    Real factor = is_valid ? (Real)a.scale : nan;
    if (a.grad) factor *= a.grad[index * a.grad_stride];
    if (a.count) factor /= *a.count;
    const Real off_label = smoothing / (Real)a.width;
    const Slopes slopes = {scores, sum, factor, 1 - smoothing + off_label, off_label, unused};
    differentiate(a, row, a.slopes + index * a.slopes_stride, slopes, is_valid ? label : -1, blockIdx.x % tiles);
  }
}

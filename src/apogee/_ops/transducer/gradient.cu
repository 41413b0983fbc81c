// A team for each row of x: its gradient, through the softmax (RAW) or not, in one read and one write.
#include "_ops/softmax/weights.cuh"
#include "_ops/transducer/cells.cuh"

struct Arguments {
  const T* x;
  const Grad* grad;
  const Real *edges, *sums;
  const Label* labels;
  T* slopes;
  Batch batch;
  int64 classes, blank, grad_stride;
};

// Spare rows at the end of a packed tensor go to the last sample.
DEVICE Counter owner_of(Counter row, const Batch& batch) {
  if (!PACKED) return row / (Counter)(batch.frames * batch.positions);
  Counter first = 0, last = batch.samples - 1;
  while (first < last) {
    const Counter middle = first + (last - first) / 2;
    if (batch.offsets[middle] <= row) first = middle + 1;
    else last = middle;
  }
  return first;
}

// The share of all paths that take each edge of a cell, times the gradient of their loss.
struct Flows {
  Real by_blank, by_label, peak, by_weight;
  int label;

  DEVICE Flows(const Arguments& a, const Extent& extent, int64 sample, int t, int u) {
    const int64 cells = a.batch.cells(), positions = a.batch.positions, origin = sample * a.batch.frames * positions;
    const int64 cell = origin + t * positions + u;
    const Real *edges = a.edges + cell, *betas = a.sums + cells;
    const bool emits = u < extent.width - 1, continues = t < extent.height - 1;
    const Real grad = widen<Real>(a.grad[sample * a.grad_stride]), before = a.sums[cell] - betas[origin];
    const Real after_blank = continues ? betas[cell + positions] : emits ? -infinity<Real>() : 0;
    const Real after_label = emits ? betas[cell + 1] : 0, label_score = edges[BY_LABEL * cells];
    label = emits ? (int)a.labels[sample * (positions - 1) + u] : -1;
    peak = edges[PEAK * cells];
    by_blank = grad * exponential(before + after_blank + edges[BY_BLANK * cells]);
    by_label = emits ? grad * exponential(before + after_label + label_score) : 0;
    by_weight = (by_blank + by_label) * exponential(-edges[LOG_MASS * cells]);
  }
};

DEVICE void subtract_at(Real (&results)[VECTOR], unsigned index, Real flow) {
  if (index < VECTOR) UNROLLED for (int i = 0; i < VECTOR; ++i) results[i] -= index == i ? flow : 0;
}

KERNEL(THREADS) transducer_gradient(const Arguments a) {
  const Counter row = team_index();
  if (row >= a.batch.rows) return;
  const Counter sample = owner_of(row, a.batch);
  const Extent extent(a.batch, sample);
  const Counter index = row - extent.start, t = index / extent.pitch, u = index % extent.pitch;
  const int classes = a.classes;
  const T* x = a.x + (int64)row * classes;
  T* out = a.slopes + (int64)row * classes;
  Real results[VECTOR];
  if (index < 0 || t >= extent.height || u >= extent.width) {
    UNROLLED for (int i = 0; i < VECTOR; ++i) results[i] = extent.is_sound ? 0 : not_a_number<Real>();
    ROLLED for (int first = threadIdx.x % TEAM * VECTOR; first < classes; first += TEAM * VECTOR) {
      store_narrowed(out + first, results);
    }
    return;
  }
  Chunk<T, VECTOR> logits[PARTS];
  if (RAW) read_slice(logits, x, Slice(0, classes));  // first, so that the flows' loads wait alongside
  const Flows flows(a, extent, sample, t, u);
  ROLLED for (int turn = 0; turn < slices_of(classes); ++turn) {
    const Slice slice(turn, classes);
    if (RAW && turn) read_slice(logits, x, slice);
    UNROLLED for (int part = 0; part < PARTS; ++part) {
      if (RAW) widen_into(results, logits[part]);
      UNROLLED for (int i = 0; i < VECTOR; ++i) {
        results[i] = RAW ? exponential(results[i] - flows.peak) * flows.by_weight : 0;
      }
      const unsigned column = slice.first + slice.offset(part);
      subtract_at(results, (unsigned)a.blank - column, flows.by_blank);
      subtract_at(results, flows.label - column, flows.by_label);
      if (slice.holds(part)) store_narrowed(out + column, results);
    }
  }
}

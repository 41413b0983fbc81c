// A team for each cell: the log-probabilities of its two edges, in one read of its logits (RAW) or from x as it is.
#include "_ops/softmax/weights.cuh"
#include "_ops/transducer/cells.cuh"

struct Arguments {
  const T* x;
  const Label* labels;
  Real* edges;
  Batch batch;
  int64 classes, blank;
  Divisor frames, positions;
};

KERNEL(THREADS) score_edges(const Arguments a) {
  const int64 cells = a.batch.cells();
  const bool exists = team_index() < cells;
  const Counter cell = exists ? team_index() : 0, frame = a.positions.quotient(cell);
  const Counter sample = a.frames.quotient(frame), t = a.frames.remainder(frame), u = a.positions.remainder(cell);
  const Extent extent(a.batch, sample);
  const bool is_inside = exists && t < extent.height && u < extent.width;
  const bool reports = is_inside && threadIdx.x % TEAM == 0;
  const T* row = a.x + (!is_inside ? 0 : PACKED ? extent.start + (int64)t * extent.pitch + u : cell) * (int)a.classes;
  const int64 label = reports && u < extent.width - 1 ? a.labels[sample * (a.batch.positions - 1) + u] : 0;

  Weights<false, false, 1> weights(row, nullptr, is_inside ? a.classes : 0, LOG2_E);
  if (RAW) weights.measure();
  if (!exists || threadIdx.x % TEAM) return;
  Real by_blank = 0, by_label = 0, peak = 0, log_mass = 0;
  if (is_inside) {
    const bool is_known = label >= 0 && label < a.classes;
    const T of_blank = row[a.blank], of_label = row[is_known ? label : 0];
    if (RAW) peak = weights.peak, log_mass = log(weights.mass);
    by_blank = (widen<Real>(of_blank) - peak) - log_mass;
    by_label = is_known ? (widen<Real>(of_label) - peak) - log_mass : not_a_number<Real>();
  }
  Real* out = a.edges + cell;
  out[BY_BLANK * cells] = by_blank, out[BY_LABEL * cells] = by_label;
  out[PEAK * cells] = peak, out[LOG_MASS * cells] = log_mass;
}

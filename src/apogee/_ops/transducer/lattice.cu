// One block for a sample's alpha, and one for its beta, which is the same walk from the opposite corner.
// A thread takes a position through the frames, one step behind its neighbour. Wider lattices take several strips.
#include "_runtime/common.cuh"
#include "variant.cuh"
#include "_ops/transducer/cells.cuh"

constexpr int AHEAD = 8;  // steps whose loads are under way at once, since a step is far shorter than a load

struct Arguments {
  const Real* edges;
  Real* sums;
  Batch batch;
};

DEVICE Real log_add(Real first, Real second) {
  const Real gap = first == second ? 0 : fabs(first - second);  // two infinities have no difference
  return fmax(first, second) + log1p(exponential(-gap));
}

// What leads into a cell. The seam is the sum of the cell beside it, where that lies in the previous strip.
struct Inflow {
  Real by_blank, by_label, seam;
};

struct Lane {
  const Real *blanks, *labels;
  Real* sums;  // all three at the lane's first cell
  int64 down;
  int across, height;
  bool is_beta, is_first;

  DEVICE bool has(int t) const { return t >= 0 && t < height; }
  DEVICE Inflow inflow(int t) const {
    Inflow in = {0, 0, -infinity<Real>()};
    if (has(t) && (is_beta || t > 0)) in.by_blank = blanks[t * down];
    if (has(t) && !is_first) in.by_label = labels[t * down];
    if (has(t) && !is_first && threadIdx.x == 0) in.seam = sums[t * down - across];
    return in;
  }
};

KERNEL(THREADS) walk_lattice(const Arguments a) {
  __shared__ Real latest[2][THREADS];
  const int64 sample = blockIdx.x / 2, cells = a.batch.cells(), positions = a.batch.positions;
  const bool is_beta = blockIdx.x % 2;
  const Extent extent(a.batch, sample);
  const int64 origin = sample * a.batch.frames * positions;
  Real* sums = a.sums + is_beta * cells;
  if (!extent.is_sound && threadIdx.x == 0) sums[origin] = not_a_number<Real>();
  const int64 corner = origin + (is_beta ? (extent.height - 1) * positions + extent.width - 1 : 0);
  const int across = is_beta ? -1 : 1, delay = threadIdx.x;

  ROLLED for (int strip = 0; strip < extent.width; strip += THREADS) {
    const int u = strip + delay, lanes = extent.width - strip < THREADS ? extent.width - strip : THREADS;
    const int64 cell = corner + across * u;
    // An edge's score lies with the cell that it leaves: the previous one for alpha, the present one for beta.
    const Lane lane = {a.edges + BY_BLANK * cells + cell - (is_beta ? 0 : positions),
                       a.edges + BY_LABEL * cells + cell - !is_beta,
                       sums + cell, across * positions, across, delay < lanes ? extent.height : 0, is_beta, u == 0};
    Real sum = u == 0 ? 0 : -infinity<Real>();
    Inflow now[AHEAD], next[AHEAD];
    UNROLLED for (int k = 0; k < AHEAD; ++k) next[k] = lane.inflow(k - delay);
    ROLLED for (int step = 0; step < extent.height + lanes - 1; step += AHEAD) {
      UNROLLED for (int k = 0; k < AHEAD; ++k) now[k] = next[k], next[k] = lane.inflow(step + AHEAD + k - delay);
      UNROLLED for (int k = 0; k < AHEAD; ++k) {
        const int t = step + k - delay;
        if (lane.has(t)) {
          const Real beside = delay ? latest[(k + 1) % 2][delay - 1] : now[k].seam;
          latest[k % 2][delay] = sum = log_add(sum + now[k].by_blank, beside + now[k].by_label);
          lane.sums[t * lane.down] = sum;
        }
        __syncthreads();
      }
    }
  }
}

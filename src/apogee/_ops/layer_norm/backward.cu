// The norms' gradients, from one read. Each team takes every n-th row, and keeps its columns' sums in registers.
// A SLICED row takes two reads: `differentiate` first measures the slices, and `join_slices` adds those up.
#include "_ops/rows.cuh"
#include "variant.cuh"

#define EACH_PART UNROLLED for (int part = 0; part < PARTS; ++part) if (columns.holds(part))
#define EACH UNROLLED for (int i = 0; i < VECTOR; ++i)

typedef Columns<TEAM, PARTS, VECTOR> Share;
constexpr int TEAMS = THREADS / TEAM, JOINERS = 128;

struct Arguments {
  const Dy* dy;
  const Saved* saved;  // y if FROM_OUTPUT, else x
  const Real *invvar, *mean;
  const Weight* weight;
  const Bias* bias;
  Dx* dx;
  Real* partials;    // [parameter, worker, column]
  Real* slice_sums;  // [row, slice, 2], with the whole row's in the place of the first slice's
  int64 rows, width, dy_stride, saved_stride, slices, workers, measures;
  double least_divisor;
};

// A thread's share of one row.
struct Loaded {
  Chunk<Dy, VECTOR> dy[PARTS];
  Chunk<Saved, VECTOR> saved[PARTS];
  Real invvar, mean;

  DEVICE void read(const Arguments& a, const Share& columns, int64 row) {
    const bool present = row < a.rows;
    EACH_PART if (present) {
      dy[part].read(a.dy + row * a.dy_stride + columns.first + Share::offset(part));
      saved[part].read(a.saved + row * a.saved_stride + columns.first + Share::offset(part));
    }
    invvar = present ? __ldg(a.invvar + row) : 0;
    mean = present && !RMS && !FROM_OUTPUT ? __ldg(a.mean + row) : 0;
  }
};

// The normalized input and dy * weight, for one part.
struct Terms {
  Real normal[VECTOR], scaled[VECTOR];

  DEVICE Terms(const Arguments& a, const Share& columns, int part, const Loaded& row, Chunk<Weight, VECTOR> weights) {
    Chunk<Bias, VECTOR> bias;
    if (HAS_WEIGHT && READS_AHEAD) weights.repack();
    if (HAS_WEIGHT && !READS_AHEAD) weights.read(a.weight + columns.first + Share::offset(part));
    if (FROM_OUTPUT && HAS_BIAS) bias.read(a.bias + columns.first + Share::offset(part));
    const Real least = a.least_divisor;
    EACH {
      Real weight = HAS_WEIGHT ? widen<Real>(weights, i) : 1, value = widen<Real>(row.saved[part], i);
      if (PLUS_ONE) weight += 1;
      scaled[i] = widen<Real>(row.dy[part], i) * weight;
      if (FROM_OUTPUT && HAS_BIAS) value -= widen<Real>(bias, i);
      const Real divisor = fabs(weight) >= least ? weight : weight < 0 ? -least : least;
      if (FROM_OUTPUT && HAS_WEIGHT) value = quotient(value, divisor);
      normal[i] = FROM_OUTPUT ? value : (value - row.mean) * row.invvar;
    }
  }
};

// Add up the block's teams, and write one partial row.
DEVICE void store_sums(Real (&sums)[PARTS][VECTOR], const Share& columns, Real* row) {
  if (TEAMS > 1) {
    __shared__ Real totals[TEAMS > 1 ? Share::SLICE : 1];
    UNROLLED for (int distance = TEAM; distance < WARP; distance *= 2) {
      UNROLLED for (int part = 0; part < PARTS; ++part) {
        EACH sums[part][i] += __shfl_xor_sync(ALL_LANES, sums[part][i], distance);
      }
    }
    ROLLED for (int warp = THREADS / WARP - 1; warp >= 0; --warp) {
      __syncthreads();
      if (threadIdx.x / WARP != warp || threadIdx.x % WARP >= TEAM) continue;
      EACH_PART EACH {
        Real& total = totals[(part * VECTOR + i) * TEAM + threadIdx.x % TEAM];
        total = sums[part][i] += warp == THREADS / WARP - 1 ? 0 : total;
      }
    }
  }
  if (threadIdx.x < TEAM) EACH_PART store_narrowed(row + columns.first + Share::offset(part), sums[part]);
}

PACKED_KERNEL(THREADS, RESIDENT) differentiate(const Arguments a) {
  const unsigned slices = SLICED ? a.slices : 1, slice = blockIdx.x % slices, worker = blockIdx.x / slices;
  const Share columns(slice, a.width);
  const int64 step = a.workers * TEAMS;
  const bool measures = !SLICED || a.measures, applies = !SLICED || !a.measures;
  Real dweight[PARTS][VECTOR] = {}, dbias[PARTS][VECTOR] = {};

  Chunk<Weight, VECTOR> weights[PARTS] = {};
  if (HAS_WEIGHT && READS_AHEAD) EACH_PART weights[part].read(a.weight + columns.first + Share::offset(part));
  Loaded now, next;
  if (READS_AHEAD) next.read(a, columns, worker * TEAMS + threadIdx.x / TEAM);

  int turn = 0;
  ROLLED for (int64 first = worker * TEAMS; first < a.rows; first += step, turn ^= 1) {
    const int64 row = first + threadIdx.x / TEAM;
    const bool present = TEAMS == 1 || row < a.rows;
    if (READS_AHEAD) now = next, next.read(a, columns, row + step);
    else now.read(a, columns, row);

    Real sums[RMS ? 1 : 2] = {};  // of scaled * normal, and of scaled
    Real* slice_sums = a.slice_sums + 2 * row * slices;
    if (measures) {
      EACH_PART if (present) {
        const Terms terms(a, columns, part, now, weights[part]);
        EACH sums[0] += terms.scaled[i] * terms.normal[i];
        if (!RMS) EACH sums[!RMS] += terms.scaled[i];
      }
      team_fold<Sum, TEAM>(sums, turn);
      if (SLICED && threadIdx.x == 0) slice_sums[2 * slice] = sums[0], slice_sums[2 * slice + 1] = sums[!RMS];
    } else {
      sums[!RMS] = slice_sums[!RMS], sums[0] = slice_sums[0];
    }

    const Real along = quotient(sums[0], (Real)a.width), level = RMS ? 0 : quotient(sums[!RMS], (Real)a.width);
    EACH_PART if (present && applies) {
      now.dy[part].repack(), now.saved[part].repack();
      const Terms terms(a, columns, part, now, weights[part]);
      Real dx[VECTOR];
      EACH {
        dx[i] = (terms.scaled[i] - level - terms.normal[i] * along) * now.invvar;
        if (SUMS_WEIGHT) dweight[part][i] += widen<Real>(now.dy[part], i) * terms.normal[i];
        if (SUMS_BIAS) dbias[part][i] += widen<Real>(now.dy[part], i);
      }
      store_narrowed(a.dx + row * a.width + columns.first + Share::offset(part), dx);
    }
  }

  if (SUMS_WEIGHT && applies) store_sums(dweight, columns, a.partials + worker * a.width);
  if (SUMS_BIAS && applies) store_sums(dbias, columns, a.partials + (SUMS_WEIGHT * a.workers + worker) * a.width);
}

KERNEL(JOINERS) join_slices(const Arguments a) {
  Real *slice_sums = a.slice_sums + 2 * a.slices * blockIdx.x, sums[2] = {};
  ROLLED for (int slice = threadIdx.x; slice < a.slices; slice += JOINERS) {
    sums[0] += slice_sums[2 * slice], sums[1] += slice_sums[2 * slice + 1];
  }
  team_fold<Sum, JOINERS>(sums, 0);
  if (threadIdx.x == 0) slice_sums[0] = sums[0], slice_sums[1] = sums[1];
}

// LayerNorm and RMSNorm. A team holds a row in registers, and reads it once.
// A row too wide for that is SLICED: `normalize` measures the slices, `join_slices` the row, `normalize` applies it.
#include "_ops/rows.cuh"
#include "variant.cuh"

#define EACH_PART UNROLLED for (int part = 0; part < PARTS; ++part) if (present && columns.holds(part))
#define EACH UNROLLED for (int i = 0; i < VECTOR; ++i)

typedef Columns<TEAM, PARTS, VECTOR> Share;
constexpr int JOINERS = 128;

struct Arguments {
  const X* x;
  const Weight* weight;
  const Bias* bias;
  Y* y;
  Real *invvar, *mean, *partials;
  int64 rows, width, stride, slices, measures;
  double eps;
};

// From sums of the deviations from a first guess. So a constant row gets its exact mean, and no noise to normalize.
struct Moments {
  Real mean, squares;

  DEVICE Moments(Real guess, const Real (&sums)[2], Real count) {
    const Real correction = quotient(sums[0], count);
    mean = guess + correction;
    squares = maximum<Real>(sums[1] - correction * sums[0], 0);
  }
  DEVICE Real invvar(const Arguments& a) const {
    return quotient((Real)1, root(quotient(squares, (Real)a.width) + (Real)a.eps));
  }
};

PACKED_KERNEL(THREADS, RESIDENT) normalize(const Arguments a) {
  const unsigned slices = SLICED ? a.slices : 1, slice = blockIdx.x % slices;
  const int64 row = (int64)(blockIdx.x / slices) * (THREADS / TEAM) + threadIdx.x / TEAM;
  const bool present = row < a.rows, leads = present && threadIdx.x % TEAM == 0;
  const Share columns(slice, a.width);
  Chunk<X, VECTOR> x[PARTS];
  EACH_PART x[part].read(a.x + row * a.stride + columns.first + Share::offset(part));

  Real mean = 0, invvar;
  if (SLICED && !a.measures) {
    invvar = a.invvar[row];
    if (!RMS) mean = a.mean[row];
  } else {
    const int64 rest = a.width - (int64)slice * Share::SLICE;
    const Real count = rest < Share::SLICE ? rest : Share::SLICE;
    Real total[1] = {}, sums[2] = {};
    if (RMS) {
      EACH_PART EACH total[0] += widen<Real>(x[part], i) * widen<Real>(x[part], i);
      team_fold<Sum, TEAM>(total, 0);
      sums[1] = total[0];
    } else {
      EACH_PART EACH total[0] += widen<Real>(x[part], i);
      team_fold<Sum, TEAM>(total, 0);
      mean = quotient(total[0], count);
      EACH_PART EACH {
        const Real deviation = widen<Real>(x[part], i) - mean;
        sums[0] += deviation, sums[1] += deviation * deviation;
      }
      team_fold<Sum, TEAM>(sums, 1);
    }
    const Moments moments(mean, sums, count);
    if (SLICED && leads)
      a.partials[2ll * blockIdx.x] = moments.mean, a.partials[2ll * blockIdx.x + 1] = moments.squares;
    if (SLICED && a.measures) return;
    if (!RMS) mean = moments.mean;
    invvar = moments.invvar(a);
    if (leads) a.invvar[row] = invvar;
    if (leads && !RMS) a.mean[row] = mean;
  }

  EACH_PART {
    const int64 column = columns.first + Share::offset(part);
    Chunk<Weight, VECTOR> weight;
    Chunk<Bias, VECTOR> bias;
    Real y[VECTOR];
    if (HAS_WEIGHT) weight.read(a.weight + column);
    if (HAS_BIAS) bias.read(a.bias + column);
    EACH {
      Real value = (widen<Real>(x[part], i) - mean) * invvar;
      if (HAS_WEIGHT) value *= PLUS_ONE ? widen<Real>(weight, i) + 1 : widen<Real>(weight, i);
      if (HAS_BIAS) value += widen<Real>(bias, i);
      y[i] = value;
    }
    store_narrowed(a.y + row * a.width + column, y);
  }
}

KERNEL(JOINERS) join_slices(const Arguments a) {
  const Real* partials = a.partials + 2 * a.slices * blockIdx.x;
  const Real last = a.width - (a.slices - 1) * Share::SLICE;
  Real total[1] = {}, sums[2] = {};
  ROLLED for (int slice = threadIdx.x; slice < a.slices; slice += JOINERS) {
    total[0] += (slice == a.slices - 1 ? last : Share::SLICE) * partials[2 * slice];
  }
  team_fold<Sum, JOINERS>(total, 0);
  const Real guess = RMS ? 0 : total[0] / a.width;
  ROLLED for (int slice = threadIdx.x; slice < a.slices; slice += JOINERS) {
    const Real count = slice == a.slices - 1 ? last : Share::SLICE, deviation = RMS ? 0 : partials[2 * slice] - guess;
    sums[0] += count * deviation, sums[1] += partials[2 * slice + 1] + count * deviation * deviation;
  }
  team_fold<Sum, JOINERS>(sums, 1);
  const Moments moments(guess, sums, a.width);
  if (threadIdx.x == 0) a.invvar[blockIdx.x] = moments.invvar(a);
  if (threadIdx.x == 0 && !RMS) a.mean[blockIdx.x] = moments.mean;
}

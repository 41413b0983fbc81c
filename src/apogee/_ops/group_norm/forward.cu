// GroupNorm and SiLU. A channel's partials are its mean and its sum of squares about that, so that nothing cancels.
#include "_ops/group_norm/patches.cuh"

struct Arguments {
  const X* x;
  const Weight* weight;
  const Bias* bias;
  X* y;
  Pair* stats;  // each group's mean and inverse deviation
  Real* partials;
  Sizes sizes;
  double eps;
};

struct Operands {
  Chunk<X, VECTOR> x;

  DEVICE void read(const Arguments& a, int64 at, bool is_last) { is_last ? x.consume(a.x + at) : x.read(a.x + at); }
  static DEVICE void ask(const Arguments& a, int64 at) { prefetch(a.x + at); }
};

struct Moments {
  double pivot, sums[2];

  DEVICE Moments(const Real* partials) : pivot(__ldg(partials)), sums() {}
  DEVICE void add(const Arguments& a, unsigned band, unsigned, Real mean, Real squares) {
    const double off = mean - pivot, weighted = off * (a.sizes.height(band) * POSITIONS);
    sums[0] += weighted, sums[1] += squares + weighted * off;
  }
  DEVICE Pair result(const Arguments& a) const {
    const double shift = sums[0] * a.sizes.share, variance = maximum(sums[1] * a.sizes.share - shift * shift, 0.0);
    return {(Real)(pivot + shift), quotient((Real)1, root((Real)(variance + a.eps)))};
  }
};

// The moments of `parts` sets together. `count`, `mean` and `squares` give those of each.
template <class Count, class Mean, class Squares>
DEVICE Pair merged(int parts, Real total, Count count, Mean mean, Squares squares) {
  Real shift = 0, sum = 0;
  _Pragma("unroll 8") for (int part = 0; part < parts; ++part) shift += count(part) * (mean(part) - mean(0));
  const Real centre = mean(0) + quotient(shift, total);
  _Pragma("unroll 8") for (int part = 0; part < parts; ++part) {
    sum += squares(part) + count(part) * (mean(part) - centre) * (mean(part) - centre);
  }
  return {centre, sum};
}

PACKED_KERNEL(THREADS, RESIDENT) measure(const Arguments a) {
  const Patch patch(a.sizes, blockIdx.x);
  Real count = 0, mean[VECTOR] = {}, squares[VECTOR] = {};
  walk<Operands, false>(a, patch, [&](const Operands& held, int64) {
    const Real share = reciprocal(count += 1);
    Real x[VECTOR];
    widen_into(x, held.x);
    EACH {  // Welford's update
      const Real off = x[i] - mean[i];
      mean[i] += off * share;
      squares[i] += off * (x[i] - mean[i]);
    }
  });
  if (POSITIONS > 1) {
    const Pair own = merged(
        VECTOR, count * VECTOR, [&](int) { return count; }, [&](int i) { return mean[i]; },
        [&](int i) { return squares[i]; });
    mean[0] = own.first, squares[0] = own.second;
  }

  __shared__ HandedIn team;
  team.put(patch, mean, squares);
  if (!patch.has_channel) return;
  const Pair all = merged(
      minimum(patch.height, TEAM), patch.height * POSITIONS,
      [&](int member) { return (Real)(patch.steps_of(member) * POSITIONS); },
      [&](int member) { return team.of(0, member); }, [&](int member) { return team.of(1, member); });
  store_partials(a, patch, all.first, all.second);
}

KERNEL(THREADS) join_groups(const Arguments a) { join_group<Moments>(a, a.stats); }

PACKED_KERNEL(THREADS, RESIDENT) apply(const Arguments a) {
  enum { MEAN, SCALE, SHIFT };
  const Patch patch(a.sizes, gridDim.x - 1 - blockIdx.x);
  const Real weight = parameter(a.weight, patch.channel, 1), bias = parameter(a.bias, patch.channel, 0);
  const Pair stats = of_group<Moments>(a, patch, a.stats);
  if (a.sizes.folders && patch.band == 0 && patch.has_channel && patch.channel % (unsigned)a.sizes.width == 0) {
    a.stats[patch.group(a.sizes)] = stats;
  }
  const Real given[] = {stats.first, stats.second * weight, bias};
  Real terms[3][CHANNELS];
  hand_out(patch, given, terms);

  walk<Operands, true>(a, patch, [&](const Operands& held, int64 at) {
    Real values[VECTOR];
    widen_into(values, held.x);
    EACH {
      const int c = i % CHANNELS;
      const Real affine = (values[i] - terms[MEAN][c]) * terms[SCALE][c] + terms[SHIFT][c];
      values[i] = SILU ? affine * logistic(affine) : affine;
    }
    store_narrowed(a.y + at, values);
  });
}

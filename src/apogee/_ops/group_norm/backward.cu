// GroupNorm's gradients. g is the gradient before the SiLU, and a channel's partials sum g * normal and g.
#include "_ops/column_sums/columns.cuh"
#include "_ops/group_norm/patches.cuh"

constexpr int SUMMED = 16;  // channels of a parameter's gradient, for each block

struct Arguments {
  const Dy* dy;
  const X* x;
  const Weight* weight;
  const Bias* bias;
  const Pair* stats;
  X* dx;
  Weight* dweight;
  Bias* dbias;
  Real* partials;
  Sizes sizes;

  DEVICE Pair* joined() const { return (Pair*)(partials + 2 * sizes.partials()); }
};

enum { MEAN, SCALE, SHIFT, ALONG, LEVEL };

struct Operands {
  Chunk<Dy, VECTOR> dy;
  Chunk<X, VECTOR> x;

  DEVICE void read(const Arguments& a, int64 at, bool is_last) {
    if (is_last) dy.consume(a.dy + at), x.consume(a.x + at);
    else dy.read(a.dy + at), x.read(a.x + at);
  }
  static DEVICE void ask(const Arguments& a, int64 at) { prefetch(a.dy + at), prefetch(a.x + at); }

  DEVICE void unpack(const Real (*terms)[CHANNELS], Real (&g)[VECTOR], Real (&centred)[VECTOR]) const {
    widen_into(g, dy), widen_into(centred, x);
    EACH {
      const int c = i % CHANNELS;
      centred[i] -= terms[MEAN][c];
      const Real affine = centred[i] * terms[SCALE][c] + terms[SHIFT][c], gate = logistic(affine);
      if (SILU) g[i] *= gate * (1 + affine * (1 - gate));
    }
  }
};

struct WeightedMeans {
  double sums[2];

  DEVICE WeightedMeans(const Real*) : sums() {}
  DEVICE void add(const Arguments& a, unsigned, unsigned channel, Real product, Real total) {
    const Real weight = parameter(a.weight, channel, 1);
    sums[0] += product * weight, sums[1] += total * weight;
  }
  DEVICE Pair result(const Arguments& a) const {
    return {(Real)(sums[0] * a.sizes.share), (Real)(sums[1] * a.sizes.share)};
  }
};

PACKED_KERNEL(THREADS, RESIDENT) measure(const Arguments a) {
  const Patch patch(a.sizes, blockIdx.x);
  const Pair stats = a.stats[patch.group(a.sizes)];
  const Real weight = parameter(a.weight, patch.channel, 1), bias = parameter(a.bias, patch.channel, 0);
  const Real given[] = {stats.first, stats.second * weight, bias};
  Real terms[3][CHANNELS], products[CHANNELS] = {}, totals[CHANNELS] = {};
  hand_out(patch, given, terms);
  walk<Operands, false>(a, patch, [&](const Operands& held, int64) {
    Real g[VECTOR], centred[VECTOR];
    held.unpack(terms, g, centred);
    EACH products[i % CHANNELS] += g[i] * centred[i], totals[i % CHANNELS] += g[i];
  });

  __shared__ HandedIn team;
  team.put(patch, products, totals);
  if (!patch.has_channel) return;
  Real product = 0, total = 0;
  _Pragma("unroll 8") for (int member = 0; member < TEAM; ++member) {
    product += team.of(0, member), total += team.of(1, member);
  }
  store_partials(a, patch, product * stats.second, total);
}

KERNEL(THREADS) join_groups(const Arguments a) { join_group<WeightedMeans>(a, a.joined()); }

// The first blocks give the parameters' gradients, which spares a launch.
PACKED_KERNEL(THREADS, RESIDENT) apply(const Arguments a) {
  const unsigned summers = (a.sizes.channels + SUMMED - 1) / SUMMED;
  if (blockIdx.x < 2 * summers) {
    const unsigned of_bias = blockIdx.x >= summers;
    if (of_bias ? !a.dbias : !a.dweight) return;
    add_up_columns<THREADS, SUMMED>(
        a.partials + of_bias * a.sizes.partials(), a.sizes.samples * a.sizes.bands, a.sizes.channels,
        blockIdx.x - of_bias * summers, [&](int64 channel, Real total) {
          if (of_bias) a.dbias[channel] = narrow<Bias>(total);
          else a.dweight[channel] = narrow<Weight>(total);
        });
    return;
  }

  const Patch patch(a.sizes, gridDim.x - 1 - blockIdx.x);
  const Pair stats = a.stats[patch.group(a.sizes)];
  const Real weight = parameter(a.weight, patch.channel, 1), bias = parameter(a.bias, patch.channel, 0);
  const Pair means = of_group<WeightedMeans>(a, patch, a.joined());
  const Real invvar = stats.second;
  const Real given[] = {stats.first, invvar * weight, bias, means.first * invvar * invvar, means.second * invvar};
  Real terms[5][CHANNELS];
  hand_out(patch, given, terms);

  walk<Operands, true>(a, patch, [&](const Operands& held, int64 at) {
    Real g[VECTOR], centred[VECTOR], dx[VECTOR];
    held.unpack(terms, g, centred);
    EACH {
      const int c = i % CHANNELS;
      dx[i] = g[i] * terms[SCALE][c] - terms[LEVEL][c] - centred[i] * terms[ALONG][c];
    }
    store_narrowed(a.dx + at, dx);
  });
}

// What GroupNorm's two directions share. Each reads its operands twice, a patch for each block: a strip of a sample's
// channels, over a band of its positions. `measure` sums the patch by channel, so its loads need not line up with the
// groups. `apply` folds those sums for the groups in its strip, and writes the patch. Where that fold would be long,
// `join_groups` does it once, in a launch between the two.
#pragma once
#include "_ops/rows.cuh"
#include "variant.cuh"

#define EACH UNROLLED for (int i = 0; i < VECTOR; ++i)

// One access has VECTOR channels of a position, or VECTOR positions of a channel. A TEAM of threads shares channels.
constexpr int THREADS = 256, CHANNELS = CHANNELS_LAST ? VECTOR : 1, POSITIONS = VECTOR / CHANNELS;
constexpr int ACROSS = THREADS / TEAM, STRIP = ACROSS * CHANNELS;

struct Sizes {
  int64 samples, channels, groups, width;  // a group has `width` channels
  int64 length, span, bands;               // the accesses along a channel, and along one of its bands
  int64 folders;                           // the threads of `apply` for each group, or 0 after `join_groups`
  double share;                            // of one element in its group's mean

  DEVICE int height(unsigned band) const { return band + 1 < bands ? span : length - band * span; }
  // Partials are [2, sample, band, channel].
  DEVICE int64 partial(unsigned sample, unsigned band, unsigned channel) const {
    return (sample * bands + band) * channels + channel;
  }
  DEVICE int64 partials() const { return samples * bands * channels; }
};

struct Pair {
  Real first, second;
};

struct Patch {
  unsigned sample, band, first;  // `first` is a channel
  unsigned member, column;       // this thread's place in its team, and its first channel's in the strip
  int height, steps;
  int64 start, stride;
  // The first STRIP threads also look after one channel each. The others have some valid one.
  unsigned channel;
  bool has_channel;

  DEVICE Patch(const Sizes& s, unsigned block) {
    const unsigned channels = s.channels, strips = (channels + STRIP - 1) / STRIP, bands = s.bands;
    first = block % strips * STRIP, band = block / strips % bands, sample = block / strips / bands;
    member = CHANNELS_LAST ? threadIdx.x / ACROSS : threadIdx.x % TEAM;
    column = CHANNELS_LAST ? threadIdx.x % ACROSS * VECTOR : threadIdx.x / TEAM;
    height = s.height(band), steps = first + column < channels ? steps_of(member) : 0;
    const int64 along = band * s.span + member;
    start = CHANNELS_LAST ? (sample * s.length + along) * s.channels + first + column
                          : ((sample * s.channels + first + column) * s.length + along) * VECTOR;
    stride = TEAM * (CHANNELS_LAST ? s.channels : VECTOR);
    has_channel = threadIdx.x < STRIP && first + threadIdx.x < channels;
    channel = has_channel ? first + threadIdx.x : first;
  }
  DEVICE int steps_of(int member) const { return (height - member + TEAM - 1) / TEAM; }
  DEVICE int64 group(const Sizes& s) const { return sample * s.groups + channel / (unsigned)s.width; }
};

template <class T>
DEVICE Real parameter(const T* values, unsigned channel, Real absent) {
  return values ? widen<Real>(values[channel]) : absent;
}

// Calls `work(operands, offset)` for each of the thread's accesses. The SECOND walk starts where the first one ended,
// since that end is still in the cache.
template <class Operands, bool SECOND, class Arguments, class Work>
DEVICE void walk(const Arguments& a, const Patch& patch, Work work) {
  const int64 stride = SECOND ? -patch.stride : patch.stride;
  int64 at = patch.start + (SECOND ? (patch.steps - 1) * patch.stride : 0);
  ROLLED for (int left = patch.steps; left > 0; left -= DEPTH, at += DEPTH * stride) {
    Operands held[DEPTH];
    UNROLLED for (int k = 0; k < DEPTH; ++k) if (k < left) held[k].read(a, at + k * stride, SECOND);
    UNROLLED for (int k = DEPTH; k < 2 * DEPTH; ++k) if (PREFETCHES && k < left) Operands::ask(a, at + k * stride);
    UNROLLED for (int k = 0; k < DEPTH; ++k) if (k < left) work(held[k], at + k * stride);
  }
}

// From the threads that look after a channel, to those that walk along it.
template <int COUNT>
DEVICE void hand_out(const Patch& patch, const Real (&given)[COUNT], Real (&taken)[COUNT][CHANNELS]) {
  __shared__ Real values[COUNT][STRIP];
  if (threadIdx.x < STRIP) UNROLLED for (int k = 0; k < COUNT; ++k) values[k][threadIdx.x] = given[k];
  __syncthreads();
  UNROLLED for (int k = 0; k < COUNT; ++k) {
    UNROLLED for (int i = 0; i < CHANNELS; ++i) taken[k][i] = values[k][patch.column + i];
  }
}

// The other way: two sums of each member, for each channel.
struct HandedIn {
  Real values[2][TEAM][STRIP];

  DEVICE void put(const Patch& patch, const Real* first, const Real* second) {
    UNROLLED for (int i = 0; i < CHANNELS; ++i) {
      values[0][patch.member][patch.column + i] = first[i], values[1][patch.member][patch.column + i] = second[i];
    }
    __syncthreads();
  }
  DEVICE Real of(int which, int member) const { return values[which][member][threadIdx.x]; }
};

template <class Arguments>
DEVICE void store_partials(const Arguments& a, const Patch& patch, Real first, Real second) {
  Real* to = a.partials + a.sizes.partial(patch.sample, patch.band, patch.channel);
  to[0] = first, to[a.sizes.partials()] = second;
}

// A Fold has two `sums`, to which it can `add` a channel's partials, and a `result`. This is one lane's share of it.
template <class Fold, class Arguments>
DEVICE Fold fold_lane(const Arguments& a, unsigned sample, unsigned group, unsigned lane, unsigned lanes) {
  const unsigned width = a.sizes.width, items = a.sizes.bands * width, first = group * width;
  const Real* partials = a.partials + a.sizes.partial(sample, 0, first);
  Fold fold(partials);
  _Pragma("unroll 4") for (unsigned item = lane; item < items; item += lanes) {
    const unsigned band = item / width, channel = item % width;
    const Real* from = partials + band * a.sizes.channels + channel;
    fold.add(a, band, first + channel, __ldg(from), __ldg(from + a.sizes.partials()));
  }
  return fold;
}

template <class Fold, class Arguments>
DEVICE void join_group(const Arguments& a, Pair* joined) {
  const unsigned groups = a.sizes.groups;
  Fold fold = fold_lane<Fold>(a, blockIdx.x / groups, blockIdx.x % groups, threadIdx.x, THREADS);
  team_fold<Sum, THREADS>(fold.sums, 0);
  if (threadIdx.x == 0) joined[blockIdx.x] = fold.result(a);
}

// The result for the group of the channel that this thread looks after. Every block folds in the same order.
template <class Fold, class Arguments>
DEVICE Pair of_group(const Arguments& a, const Patch& patch, const Pair* joined) {
  const unsigned folders = a.sizes.folders, width = a.sizes.width;
  if (folders == 0) return joined[patch.group(a.sizes)];
  __shared__ Pair results[STRIP];
  const unsigned first = patch.first / width, place = threadIdx.x / folders, lane = threadIdx.x % folders;
  const bool present = first + place < a.sizes.groups && (first + place) * width < patch.first + STRIP;
  Fold fold = fold_lane<Fold>(a, patch.sample, present ? first + place : first, present ? lane : ~0u, folders);
  ROLLED for (int distance = folders / 2; distance > 0; distance /= 2) {
    UNROLLED for (int k = 0; k < 2; ++k) fold.sums[k] += __shfl_xor_sync(ALL_LANES, fold.sums[k], distance);
  }
  if (present && lane == 0) results[place] = fold.result(a);
  __syncthreads();
  return results[patch.channel / width - first];
}

// A team's softmax of a row, before the division. The row stays in registers, unless it has several slices (LOOPS).
#pragma once
#include "_ops/rows.cuh"
#include "variant.cuh"

typedef Columns<TEAM, PARTS, VECTOR> Slice;
typedef Chunk<unsigned char, VECTOR> Flags;

DEVICE Counter team_index() { return (Counter)blockIdx.x * (THREADS / TEAM) + threadIdx.x / TEAM; }
DEVICE int slices_of(int width) { return LOOPS ? (width + Slice::SLICE - 1) / Slice::SLICE : 1; }

// Divides a counter by a multiplication, at a tenth of the instructions.
struct Divisor {
  int64 size, multiplier, shift;

  DEVICE Counter quotient(Counter top) const {
    return sizeof(Counter) == 4 ? (uint64)(unsigned)top * (unsigned)multiplier >> (int)shift : top / size;
  }
  DEVICE Counter remainder(Counter top) const { return top - quotient(top) * (Counter)size; }
};

// Parts beyond the end get the row's first chunk, which must exist. Behind a condition, ptxas would move each load
// down to its use, and they would wait one after another.
template <class Item>
DEVICE void read_slice(Chunk<Item, VECTOR> (&chunks)[PARTS], const Item* row, const Slice& slice) {
  UNROLLED for (int part = 0; part < PARTS; ++part) {
    chunks[part].read(row + (slice.holds(part) ? (unsigned)slice.first + slice.offset(part) : 0));
  }
}

// 2^(rate * (SIGN * score - peak)). The rate is positive, and comes last so that the peak's weight is exactly 1.
// Without RAGGED, VECTOR divides `seen`.
template <bool MASKED, bool RAGGED, int SIGN>
struct Weights {
  const T* row;
  const unsigned char* mask;
  int seen;
  Real rate, peak, mass, values[PARTS][VECTOR];

  DEVICE Weights(const T* row, const unsigned char* mask, int seen, Real rate)
      : row(row), mask(mask), seen(seen), rate(rate), peak(lowest<Real>()), mass(0) {}

  // Fills `values` with the scores, and returns the highest so far. A NaN reaches the mass instead.
  DEVICE Real read(const Slice& slice) {
    Chunk<T, VECTOR> scores[PARTS];
    Flags hides[PARTS];
    read_slice(scores, row, slice);
    if (MASKED) read_slice(hides, mask, slice);
    Real highest = peak;
    UNROLLED for (int part = 0; part < PARTS; ++part) {
      Real of_part = highest;
      widen_into(values[part], scores[part]);
      UNROLLED for (int i = 0; i < VECTOR; ++i) {
        const bool hidden = (MASKED && hides[part].items[i]) || (RAGGED && slice.offset(part) + i >= slice.left);
        values[part][i] = hidden ? -infinity<Real>() : SIGN * values[part][i];
        of_part = fmax(of_part, values[part][i]);
      }
      highest = RAGGED || slice.holds(part) ? of_part : highest;
    }
    return highest;
  }

  // Turns the scores into weights, and returns their sum.
  DEVICE Real weigh(const Slice& slice) {
    Real sum = 0;
    UNROLLED for (int part = 0; part < PARTS; ++part) {
      if (!slice.holds(part)) continue;
      UNROLLED for (int i = 0; i < VECTOR; ++i) sum += values[part][i] = two_to_the((values[part][i] - peak) * rate);
    }
    return sum;
  }

  DEVICE void raise_peak(Real higher) {
    if (LOOPS) mass *= two_to_the((peak - higher) * rate);
    peak = higher;
  }

  // Gives each thread the row's peak and mass. Every thread of the block must call it.
  DEVICE void measure() {
    const Slice only(0, seen);
    if (LOOPS) ROLLED for (int index = 0; index < slices_of(seen); ++index) {
      const Slice slice(index, seen);
      raise_peak(read(slice));
      mass += weigh(slice);
    }
    Real folded[1] = {LOOPS ? peak : read(only)};
    team_fold<Largest, TEAM>(folded, 0);
    raise_peak(folded[0]);
    folded[0] = LOOPS ? mass : weigh(only);
    team_fold<Sum, TEAM>(folded, 1);
    mass = folded[0];
  }
};

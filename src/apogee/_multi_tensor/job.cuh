// What the generated code of a job calls. codegen.py writes that code.
#pragma once
#include "_runtime/common.cuh"

#define EACH UNROLLED for (int i = 0; i < WIDTH; ++i)

struct Input {
  void* values;
  const int64* index;
};

// launch.py packs this. No array may be empty, so each has a spare entry.
template <class Real, int COLUMNS, int INPUTS, int WIDE, int NARROW>
struct ArgumentsOf {
  const int64* table;  // table.py describes it
  int count, span, guide_shift, blocks;
  void* const* columns[COLUMNS + 1];
  Real* prepared;  // what `prepare` works out for each row
  Real* partials;  // each block's totals
  void* totals;
  int totals_stride, totals_are_double;
  Input inputs[INPUTS + 1];
  double wide[WIDE + 1];
  Real narrow[NARROW + 1];
};

template <class Real>
DEVICE Real sign(Real value) { return (Real)((value > 0) - (value < 0)); }

template <class T, class Real>
DEVICE Real rounded(Real value) { return widen<Real>(narrow<T>(value)); }

// The bit tricks from here on have twins in bits.py. A change would make a resumed run differ from an unbroken one.
DEVICE unsigned mix(unsigned bits) {
  bits = (bits ^ bits >> 16) * 0x21F0AAADu;
  bits = (bits ^ bits >> 15) * 0x735A2D97u;
  return bits ^ bits >> 15;
}

DEVICE unsigned noise_key(int64 label, int step) { return mix(mix((unsigned)label) + step); }

template <int DRAW>
DEVICE bfloat16 dithered(float value, unsigned bits) {
  UNROLLED for (int draw = 0; draw < DRAW; ++draw) bits *= 0x2C9277B5u;
  return {(unsigned short)(value != value ? 0x7FC0 : (__float_as_uint(value) + (bits >> 16)) >> 16)};
}

DEVICE float joined(float weight, float remainder) {
  const float master = __uint_as_float(__float_as_uint(weight) + (int)remainder);
  return master != master ? weight : master;
}

DEVICE unsigned bits_to_split(float master) { return master != master ? 0x7FC00000u : __float_as_uint(master); }
DEVICE float high_half(float master) { return __uint_as_float((bits_to_split(master) + 0x8000) & 0xFFFF0000u); }
DEVICE float low_half(float master) { return (short)bits_to_split(master); }

template <class T, class Bits, int DROPPED_BYTES, class Real>
DEVICE Real leading_bytes(Real value) {
  union {
    T number;
    Bits bits;
  } both = {narrow<T>(value)};
  both.bits &= (Bits)(~0ull << 8 * DROPPED_BYTES);
  return widen<Real>(both.number);
}

// One thread's WIDTH elements of a row. Unless MASKED, all exist and are aligned.
template <int WIDTH, bool MASKED>
struct Place {
  static constexpr int RUN = WARP * WIDTH;  // elements for each fingerprint
  int64 start;
  int remaining;  // elements from `start` to the row's end, if MASKED

  DEVICE bool holds(int i) const { return !MASKED || i < remaining; }

  template <class T>
  DEVICE void load(const T* column, Chunk<T, WIDTH>& chunk) const {
    if (!MASKED) chunk.load(column + start);
    else EACH chunk.items[i] = holds(i) ? column[start + i] : T();
  }

  template <class T>
  DEVICE void store(T* column, const Chunk<T, WIDTH>& chunk) const {
    if (!MASKED) chunk.store(column + start);
    else EACH if (holds(i)) column[start + i] = chunk.items[i];
  }

  DEVICE int64 recall(const int64* fingerprints) const {
    return holds(-(int)(threadIdx.x % WARP * WIDTH)) ? fingerprints[(uint64)start / RUN] : 0;
  }

  template <class Real>
  DEVICE int64 fingerprint(const Real (&values)[WIDTH]) const {
    uint64 sum = 0;
    EACH {
      const int factor = mix(threadIdx.x % WARP * WIDTH + i + 1) | 1;
      if (holds(i)) sum += (int64)(int)__float_as_uint((float)values[i]) * factor;
    }
#ifdef HAS_WARP_SUM  // in three pieces, whose sums over a warp fit 32 bits
    const uint64 low = warp_sum(sum & 0x7ffffff), middle = warp_sum(sum >> 27 & 0x7ffffff), high = warp_sum(sum >> 54);
    return low + (middle << 27) + (high << 54);
#else
    return warp_fold<Sum>(sum);
#endif
  }

  DEVICE void remember(int64* fingerprints, int64 fingerprint) const {
    if (threadIdx.x % WARP == 0 && holds(0)) fingerprints[(uint64)start / RUN] = fingerprint;
  }
};

template <class T, int WIDTH>
DEVICE bool is_aligned(const T* column) { return (uint64)column % Chunk<T, WIDTH>::ALIGNMENT == 0; }

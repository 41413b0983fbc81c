// What every kernel shares: the dtypes, wide accesses, and sums over a warp or a block.
// NVRTC has no system headers, and `long` has 32 bits on Windows.
#pragma once

#define DEVICE __device__ __forceinline__
// A packed kernel takes few enough registers for that many blocks on a multiprocessor. Left alone, ptxas would spill.
#define PACKED_KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#define KERNEL(threads) PACKED_KERNEL(threads, 1)
#define ROLLED _Pragma("unroll 1")
#define UNROLLED _Pragma("unroll")

#include "_runtime/intrinsics.cuh"

typedef long long int64;
typedef unsigned long long uint64;
struct float16 {
  unsigned short bits;
};
struct bfloat16 {
  unsigned short bits;
};

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

#ifndef HAS_BFLOAT16_CVT
DEVICE unsigned short bfloat16_of_float(float value) {
  unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
#endif

template <class T>
struct Dtype {
  template <class Real>
  static DEVICE Real widen(T value) { return (Real)value; }
  template <class Real>
  static DEVICE T narrow(Real value) { return (T)value; }
};

template <>
struct Dtype<float16> {
  template <class Real>
  static DEVICE Real widen(float16 value) { return float_of_half(value.bits); }
  template <class Real>
  static DEVICE float16 narrow(Real value) { return {half_of_float((float)value)}; }
};

template <>
struct Dtype<bfloat16> {
  template <class Real>
  static DEVICE Real widen(bfloat16 value) { return __uint_as_float((unsigned)value.bits << 16); }
  template <class Real>
  static DEVICE bfloat16 narrow(Real value) { return {bfloat16_of_float((float)value)}; }
};

template <class Real, class T>
DEVICE Real widen(T value) { return Dtype<T>::template widen<Real>(value); }

template <class T, class Real>
DEVICE T narrow(Real value) { return Dtype<T>::narrow(value); }

// Consecutive elements that one thread moves in as few accesses as can be. Their address is a multiple of ALIGNMENT.
template <class T, int COUNT, bool WIDE = sizeof(T) * COUNT >= 8>
struct Chunk {
  static constexpr int BYTES = sizeof(T) * COUNT, ALIGNMENT = BYTES < 16 ? BYTES : 16;
  union {
    T items[COUNT];
    unsigned words[BYTES / ALIGNMENT][ALIGNMENT / 4];
  };

  DEVICE void load(const T* from) {
    UNROLLED for (int i = 0; i < BYTES / ALIGNMENT; ++i) load_bytes((const char*)from + i * ALIGNMENT, words[i]);
  }
  // For memory that nothing writes during the launch.
  DEVICE void read(const T* from) {
    UNROLLED for (int i = 0; i < BYTES / ALIGNMENT; ++i) read_bytes((const char*)from + i * ALIGNMENT, words[i]);
  }
  // For the last read of memory that is still in the cache.
  DEVICE void consume(const T* from) {
    UNROLLED for (int i = 0; i < BYTES / ALIGNMENT; ++i) consume_bytes((const char*)from + i * ALIGNMENT, words[i]);
  }
  // Makes the compiler unpack the items again, where it would keep each in a register of its own.
  DEVICE void repack() {
    UNROLLED for (int i = 0; i < BYTES / 4; ++i) conceal(words[i / (ALIGNMENT / 4)][i % (ALIGNMENT / 4)]);
  }
  DEVICE void store(T* to) const {
    UNROLLED for (int i = 0; i < BYTES / ALIGNMENT; ++i) store_bytes((char*)to + i * ALIGNMENT, words[i]);
  }
};

template <class T, int COUNT>
struct Chunk<T, COUNT, false> {
  static constexpr int ALIGNMENT = sizeof(T);
  T items[COUNT];

  DEVICE void load(const T* from) { UNROLLED for (int i = 0; i < COUNT; ++i) items[i] = from[i]; }
  DEVICE void read(const T* from) { load(from); }
  DEVICE void consume(const T* from) { load(from); }
  DEVICE void repack() {}
  DEVICE void store(T* to) const { UNROLLED for (int i = 0; i < COUNT; ++i) to[i] = items[i]; }
};

template <class Real, class T, int COUNT, bool WIDE>
DEVICE Real widen(const Chunk<T, COUNT, WIDE>& chunk, int i) { return widen<Real>(chunk.items[i]); }

// One instruction, where the compiler would take two for an upper half.
template <class Real, int COUNT>
DEVICE Real widen(const Chunk<bfloat16, COUNT, true>& chunk, int i) {
  const unsigned word = chunk.words[i / 8][i % 8 / 2];
  return __uint_as_float(i % 2 ? word & 0xffff0000u : word << 16);
}

template <class T, int COUNT, class Real>
DEVICE void widen_into(Real (&values)[COUNT], const Chunk<T, COUNT>& chunk) {
  UNROLLED for (int i = 0; i < COUNT; ++i) values[i] = widen<Real>(chunk, i);
}

template <class T, int COUNT, bool WIDE, class Real>
DEVICE void narrow_into(Chunk<T, COUNT, WIDE>& chunk, const Real (&values)[COUNT]) {
  UNROLLED for (int i = 0; i < COUNT; ++i) chunk.items[i] = narrow<T>(values[i]);
}

#ifdef HAS_BFLOAT16_CVT  // two at a time, and not on the unit that the exponentials need
template <int COUNT>
DEVICE void narrow_into(Chunk<float16, COUNT, true>& chunk, const float (&values)[COUNT]) {
  UNROLLED for (int i = 0; i < COUNT; i += 2)
    chunk.words[i / 8][i % 8 / 2] = halves_of_floats(values[i], values[i + 1]);
}
template <int COUNT>
DEVICE void narrow_into(Chunk<bfloat16, COUNT, true>& chunk, const float (&values)[COUNT]) {
  UNROLLED for (int i = 0; i < COUNT; i += 2) {
    chunk.words[i / 8][i % 8 / 2] = bfloat16s_of_floats(values[i], values[i + 1]);
  }
}
#endif

template <class T, int COUNT, class Real>
DEVICE void store_narrowed(T* to, const Real (&values)[COUNT]) {
  Chunk<T, COUNT> chunk;
  narrow_into(chunk, values);
  chunk.store(to);
}

DEVICE double quotient(double top, double bottom) { return top / bottom; }
DEVICE double root(double value) { return sqrt(value); }
DEVICE double exponential(double value) { return exp(value); }
DEVICE double two_to_the(double value) { return exp2(value); }
DEVICE double reciprocal(double value) { return 1 / value; }
constexpr double LOG2_E = 1.4426950408889634;

template <class Real>
DEVICE Real not_a_number() { return __uint_as_float(0x7fc00000); }
template <class Real>
DEVICE Real infinity() { return __uint_as_float(0x7f800000); }
template <class Real>
DEVICE Real lowest() { return sizeof(Real) == 8 ? -1.7976931348623157e308 : -3.4028234663852886e38; }  // finite

// Unlike fmax and fmin, and like torch, these keep a NaN.
template <class Real>
DEVICE Real maximum(Real a, Real b) { return a > b || a != a ? a : b; }
template <class Real>
DEVICE Real minimum(Real a, Real b) { return a < b || a != a ? a : b; }

template <class Real>
DEVICE Real logistic(Real value) { return reciprocal(1 + two_to_the(value * (Real)-LOG2_E)); }

template <class Real>
DEVICE bool is_finite(Real value) { return value - value == 0; }

struct Sum {
  template <class T>
  static DEVICE T of(T a, T b) { return a + b; }
};
struct Largest {
  template <class T>
  static DEVICE T of(T a, T b) { return maximum(a, b); }
};

// Both folds have a fixed order, and give every thread the result.
template <class Fold, class T>
DEVICE T warp_fold(T value) {
  UNROLLED for (int distance = WARP / 2; distance > 0; distance /= 2) {
    value = Fold::of(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return value;
}

template <class Fold, int THREADS, class T>
DEVICE T block_fold(T value) {
  value = warp_fold<Fold>(value);
  if (THREADS == WARP) return value;
  __shared__ T of_warps[THREADS / WARP];
  __syncthreads();  // an earlier fold may still be reading
  if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = value;
  __syncthreads();
  value = of_warps[0];
  UNROLLED for (int warp = 1; warp < THREADS / WARP; ++warp) value = Fold::of(value, of_warps[warp]);
  return value;
}

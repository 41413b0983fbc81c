// As much of CUDA C++ as our kernels use, for a host compiler.
#pragma once

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct Index {
  unsigned x, y, z;
};
extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
extern int launch_status;
void __syncthreads();
unsigned long long exchange_in_warp(unsigned long long value, int lane);
}

template <class To, class From>
inline To same_bits(From from) {
  To to = To();
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

template <class T>
inline T __shfl_xor_sync(unsigned, T value, int distance) {
  return same_bits<T>(exchange_in_warp(same_bits<unsigned long long>(value), threadIdx.x % 32 ^ distance));
}

template <class T>
inline T __ldg(const T* from) { return *from; }
inline void __threadfence_block() {}
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }

#define UNARY(name)                                            \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                        \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
namespace host_math {
UNARY(fabs) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(tanh) BINARY(pow) BINARY(atan2)
BINARY(fmax) BINARY(copysign) UNARY(erf) UNARY(exp2)
}
using namespace host_math;

// A kernel's one parameter comes as bytes.
template <class Arguments>
inline void call_with_bytes(void (*kernel)(Arguments), void* bytes) { kernel(*(Arguments*)bytes); }
template <class Arguments>
constexpr int argument_bytes(void (*)(Arguments)) { return sizeof(Arguments); }

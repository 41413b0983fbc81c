// All of our inline PTX. Each instruction exists from sm_50 on, unless it stands behind a check.
#pragma once

// These name the global space, which the compiler cannot infer for an address that came out of a table.
DEVICE void load_bytes(const void* from, unsigned (&words)[4]) {
  asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from));
}

DEVICE void load_bytes(const void* from, unsigned (&words)[2]) {
  asm volatile("ld.global.v2.b32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(from));
}

DEVICE void read_bytes(const void* from, unsigned (&words)[4]) {
  asm volatile("ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from));
}

DEVICE void read_bytes(const void* from, unsigned (&words)[2]) {
  asm volatile("ld.global.nc.v2.b32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(from));
}

// The cache gives these lines up first.
DEVICE void consume_bytes(const void* from, unsigned (&words)[4]) {
  asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from));
}

DEVICE void consume_bytes(const void* from, unsigned (&words)[2]) {
  asm volatile("ld.global.cs.v2.b32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(from));
}

DEVICE void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

DEVICE void conceal(unsigned& word) { asm volatile("" : "+r"(word)); }

DEVICE void store_bytes(void* to, const unsigned (&words)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]),
               "r"(words[3]));
}

DEVICE void store_bytes(void* to, const unsigned (&words)[2]) {
  asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(words[0]), "r"(words[1]));
}

DEVICE float float_of_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE unsigned short half_of_float(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

#if __CUDA_ARCH__ >= 800
#define HAS_BFLOAT16_CVT
DEVICE unsigned short bfloat16_of_float(float value) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

#define HAS_WARP_SUM
DEVICE unsigned warp_sum(unsigned value) {
  asm volatile("redux.sync.add.u32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}

DEVICE unsigned halves_of_floats(float first, float second) {
  unsigned word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  return word;
}

DEVICE unsigned bfloat16s_of_floats(float first, float second) {
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  return word;
}
#endif

// Within two units in the last place, over the whole range, at a third of the instructions of the exact ones.
DEVICE float quotient(float top, float bottom) {
  float result;
  asm("div.full.f32 %0, %1, %2;" : "=f"(result) : "f"(top), "f"(bottom));
  return result;
}

DEVICE float root(float value) {
  float result;
  asm("sqrt.approx.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

// Its error grows with the argument's size, as that of the argument's own rounding does. Subnormal results are 0.
DEVICE float exponential(float value) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value * 1.4426950408889634f));
  return result;
}

// One instruction, for a caller that has the factor log2(e) in a constant of its own.
DEVICE float two_to_the(float value) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

// Within one unit in the last place, unless the value or the result is subnormal.
DEVICE float reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

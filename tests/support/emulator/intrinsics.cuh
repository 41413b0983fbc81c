// Takes the place of our inline PTX. Like a GPU, it fails the launch for a wide access that is not aligned.
#pragma once

inline void check_alignment(const void* address, unsigned long bytes) {
  if ((unsigned long)address % bytes) launch_status = 716;
}

template <int WORDS>
DEVICE void load_bytes(const void* from, unsigned (&words)[WORDS]) {
  check_alignment(from, sizeof(words));
  __builtin_memcpy(words, from, sizeof(words));
}

template <int WORDS>
DEVICE void read_bytes(const void* from, unsigned (&words)[WORDS]) { load_bytes(from, words); }
template <int WORDS>
DEVICE void consume_bytes(const void* from, unsigned (&words)[WORDS]) { load_bytes(from, words); }
DEVICE void prefetch(const void*) {}
DEVICE void conceal(unsigned&) {}

template <int WORDS>
DEVICE void store_bytes(void* to, const unsigned (&words)[WORDS]) {
  check_alignment(to, sizeof(words));
  __builtin_memcpy(to, words, sizeof(words));
}

DEVICE float float_of_half(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = __builtin_ldexpf(exponent ? fraction + 1024 : 2 * fraction, exponent - 25);
  if (exponent == 31) size = fraction ? __builtin_nanf("") : __builtin_inff();
  return bits >> 15 ? -size : size;
}

DEVICE unsigned short half_of_float(float value) {
  const unsigned short sign = __float_as_uint(value) >> 31 << 15;
  const float size = fabs(value);
  if (!(size < 65520)) return size != size ? 0x7fff : sign | 0x7c00;
  const int exponent = size < 1.0f / 16384 ? -14 : __builtin_ilogbf(size);
  return sign | (((exponent + 14) << 10) + (int)__builtin_rintf(__builtin_ldexpf(size, 10 - exponent)));
}

DEVICE float quotient(float top, float bottom) { return top / bottom; }
DEVICE float root(float value) { return sqrt(value); }
DEVICE float exponential(float value) { return exp(value); }
DEVICE float two_to_the(float value) { return exp2(value); }
DEVICE float reciprocal(float value) { return 1 / value; }

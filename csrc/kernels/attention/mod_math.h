// What a user's traced score and mask functions are written in. They also run on dead positions, whose results are
// dropped, so everything here is defined for every input: integers wrap, casts saturate and indices are clamped.
#pragma once

#include "tile/convert.h"

namespace flash_ck {

// A score's value, and its derivative with respect to the score that it was made from.
struct Dual {
  float value, slope;
};

// For each element that a score function reads and that is to get a gradient: where that goes, and the derivative of
// the score with respect to the element.
template <int kCount>
struct Reads {
  struct {
    float* gradient;
    float slope;
  } each[kCount];
};

// A user's functions take this form, with kScore or kMask set for those that exist.
struct NoMods {
  static constexpr bool kScore = false, kMask = false;
  static DEVICE Dual score(float score, int batch, int head, int query, int key, const Captured* captured);
  static DEVICE bool visible(int batch, int head, int query, int key, const Captured* captured);
  static constexpr int kReads = 0;  // if there are any, `reads` takes the arguments of `score`, and gives their `Reads`
};

// For fp32 inputs, where `fast_tanh` would be the largest error. Near 0 it is Lambert's continued fraction.
DEVICE float precise_tanh(float x) {
  const float size = magnitude(x), square = x * x;
  const bool small = size < 0.7f;
  const float over = small ? size * square * fused(14, square, 315) : 2;
  const float under = small ? fused(fused(15, square, 420), square, 945) : 1 + fast_exp2(2 * kLog2e * size);
  const float result = fused(-over, fast_reciprocal(under), small ? size : 1);
  return x < 0 ? -result : result;
}

}  // namespace flash_ck

namespace flash_ck::mod {

constexpr float kNotANumber = __builtin_bit_cast(float, 0x7fc00000u);

template <class T>
constexpr int kBits = 8 * sizeof(T);
template <class T>
using Wrapping = If<kSame<T, int>, u32, If<kSame<T, i64>, u64, T>>;

template <class T>
DEVICE T add(T a, T b) {
  return Wrapping<T>(a) + Wrapping<T>(b);
}
template <class T>
DEVICE T subtract(T a, T b) {
  return Wrapping<T>(a) - Wrapping<T>(b);
}
template <class T>
DEVICE T multiply(T a, T b) {
  return Wrapping<T>(a) * Wrapping<T>(b);
}
template <class T>
DEVICE T negate(T x) {
  return -Wrapping<T>(x);
}

template <class T>
DEVICE T absolute(T x) {
  if constexpr (kSame<T, float>)
    return magnitude(x);
  else
    return x < 0 ? negate(x) : x;
}

// A divisor of 0 counts as 1.
template <class T>
DEVICE T truncate_divide(T a, T b) {
  const T quotient = a / (((b == 0) | (b == -1)) ? 1 : b);
  return b == -1 ? negate(a) : quotient;
}

template <class T>
DEVICE T floor_divide(T a, T b) {
  // A negative quotient rounds down to ~((|a| - 1) / |b|): one unsigned division, which is cheap by a constant.
  const bool flipped = (b > 0) ? a < 0 : (b < 0) & (a > 0);
  const Wrapping<T> dividend = Wrapping<T>(absolute(a)) - flipped, divisor = b == 0 ? 1 : absolute(b);
  const T quotient = dividend / divisor;
  return b == 0 ? a : flipped ? ~quotient : quotient;
}

template <class T>
DEVICE T shift_left(T x, T bits) {
  return Wrapping<T>(bits) < kBits<T> ? Wrapping<T>(x) << (bits & (kBits<T> - 1)) : 0;
}
template <class T>
DEVICE T shift_right(T x, T bits) {
  return x >> min<Wrapping<T>>(bits, kBits<T> - 1);
}

// Either operand's NaN is the result.
template <class T>
DEVICE T minimum(T a, T b) {
  return ((a < b) | (a != a)) ? a : b;
}
template <class T>
DEVICE T maximum(T a, T b) {
  return ((a > b) | (a != a)) ? a : b;
}

// The instruction would flush the reciprocal of the largest floats, which masks are made of.
DEVICE float reciprocal(float x) {
  const float scale = magnitude(x) > 0x1p126f ? 0.25f : 1;
  return fast_reciprocal(x * scale) * scale;
}

// One Newton step makes a quotient exact wherever it can be, without the subroutine that IEEE division calls.
DEVICE float divide(float a, float b) {
  const float inverse = reciprocal(b), estimate = a * inverse;
  const float refined = fused(fused(-estimate, b, a), inverse, estimate);
  return magnitude(refined) < kInfinity ? refined : estimate;
}

// Exact. Each round takes off 18 bits of the quotient, so that one round is nearly always enough.
DEVICE float fmod(float a, float b) {
  const float size = magnitude(b);
  float rest = ((magnitude(a) < kInfinity) & (size >= 0x1p-126f)) ? magnitude(a) : kNotANumber;
  NO_UNROLL
  while (magnitude(rest) >= size) {
    const int excess = max((bit_cast<int>(magnitude(rest)) >> 23) - (bit_cast<int>(size) >> 23) - 18, 0);
    const float step = bit_cast<float>(bit_cast<int>(size) + (excess << 23));
    rest = fused(-floor_of(fused(rest, reciprocal(step), 0.5f)), step, rest);
  }
  rest = rest < 0 ? rest + size : rest;
  return a < 0 ? -rest : rest;
}

// The coefficients rise from the constant term.
template <class... Higher>
DEVICE float polynomial(float x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0)
    return lowest;
  else
    return fused(polynomial(x, higher...), x, lowest);
}

// Near a function's zero, the instruction or the formula keeps only an absolute accuracy. A series takes over there.
DEVICE float log1p_near_zero(float x) {
  const float s = x * fast_reciprocal(2 + x);
  return s * polynomial(s * s, 2, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9, 2.f / 11);
}
DEVICE float log1p(float x) { return magnitude(x) < 0.5f ? log1p_near_zero(x) : fast_log2(1 + x) * kLn2; }
DEVICE float log2(float x) { return magnitude(x - 1) < 0.5f ? log1p_near_zero(x - 1) * kLog2e : fast_log2(x); }

DEVICE float expm1(float x) {
  return magnitude(x) < 0.25f ? x * polynomial(x, 1, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720)
                              : fast_exp2(kLog2e * x) - 1;
}

// Finite for a little longer than exp(x) is.
DEVICE float half_exp(float x) { return fast_exp2(fused(kLog2e, x, -1)); }
DEVICE float cosh(float x) { return half_exp(x) + half_exp(-x); }
DEVICE float sinh(float x) {
  return magnitude(x) < 0.25f ? x * polynomial(x * x, 1, 1.f / 6, 1.f / 120) : half_exp(x) - half_exp(-x);
}

DEVICE float power(float base, float exponent) {
  const float size = magnitude(base) == 1 ? 1 : fast_exp2(exponent * log2(magnitude(base)));
  const bool whole = floor_of(exponent) == exponent, odd = whole & (floor_of(exponent / 2) != exponent / 2);
  const bool real = whole | !((base < 0) & (base > -kInfinity));
  return exponent == 0 ? 1 : !real ? kNotANumber : (odd & (bit_cast<int>(base) < 0)) ? -size : size;
}

// The fraction of a period in an angle of 2^16 or more, in units of 2^-64: Payne and Hanek's reduction.
DEVICE u64 fraction_of_a_period(float angle) {
  constexpr u64 kHigh = 0x28be60db9391054a, kMiddle = 0x7f09d5f47d4d3770, kLow = 0x36d8a5664f10e410;  // 2^192 / 2 pi
  const u32 bits = bit_cast<u32>(angle), mantissa = (bits & 0x7fffff) | 0x800000, shift = 278 - (bits >> 23 & 0xff);
  const u64 low = shift < 64 ? kLow : shift < 128 ? kMiddle : kHigh;
  const u64 high = shift < 64 ? kMiddle : shift < 128 ? kHigh : 0;
  const u64 fraction = mantissa * (low >> shift % 64 | high << 1 << (63 - shift % 64));
  return angle < 0 ? -fraction : fraction;
}

// sin(x), or with kLeads a quarter period ahead. The instructions lose the phase of a large x, and miss the zeros.
template <bool kLeads>
DEVICE float sinusoid(float x) {
  const float half_periods = floor_of(fused(x, 2 / kTwoPi, kLeads ? 1 : 0.5f));
  const float zero = half_periods - (kLeads ? 0.5f : 0);
  float rest = fused(zero, 0x1.ee59dap-49f, fused(zero, 0x1.777a5cp-24f, fused(zero, -0x1.921fb6p1f, x)));  // pi
  bool falls = floor_of(half_periods / 2) != half_periods / 2;
  if (rarely((magnitude(x) >= 0x1p16f) & (magnitude(x) < kInfinity))) {
    constexpr u64 kQuarter = 1ull << 62;
    const u64 phase = fraction_of_a_period(x) + kLeads * kQuarter;
    rest = float(i64(phase << 1)) * (kTwoPi * 0x1p-65f);
    falls = (phase + kQuarter) >> 63;
  }
  rest = falls ? -rest : rest;
  return rest * polynomial(rest * rest, 1, -1.f / 6, 1.f / 120, -1.f / 5040, 1.f / 362880, -1.f / 39916800);
}
DEVICE float sin(float x) { return sinusoid<false>(x); }
DEVICE float cos(float x) { return sinusoid<true>(x); }

DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-kLog2e * x)); }

// Away from zero it is Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
DEVICE float erf(float x) {
  const float t = fast_reciprocal(fused(0.3275911f, magnitude(x), 1));
  const float series = t * polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  const float size = fused(-series, fast_exp2(-kLog2e * x * x), 1);
  return magnitude(x) < 0.125f ? 1.12837917f * x * polynomial(x * x, 1, -1.f / 3, 1.f / 10) : x < 0 ? -size : size;
}

template <class Narrow>
DEVICE float rounded_to(float x) {
  return to_float(from_float<Narrow>(x));
}

template <class To, class From>
DEVICE To cast(From x) {
  if constexpr (kSame<From, float> && !kSame<To, bool>) {
    constexpr float kLimit = 1ull << (kBits<To> - 1);
    return To(x > -kLimit ? min(x, kLimit * (1 - 0x1p-24f)) : -kLimit);
  } else {
    return To(x);
  }
}

// A negative index counts from the end, as in Python.
template <class Index>
DEVICE u32 position(Index index, int size) {
  if constexpr (kSame<Index, u32>)
    return min<u32>(index, size - 1);
  else
    return clamp<Index>(index < 0 ? index + size : index, 0, size - 1);
}

template <class Stored, class... Index>
DEVICE auto load(const Captured& tensor, Index... indices) {
  const Stored* element = static_cast<const Stored*>(tensor.data);
  [[maybe_unused]] int axis = 0;
  ((element += position(indices, tensor.sizes[axis]) * tensor.strides[axis], ++axis), ...);
  if constexpr (kSame<Stored, f16> || kSame<Stored, bf16>)
    return to_float(*element);
  else
    return *element;
}

template <class... Index>
DEVICE float* gradient_of(const Captured& tensor, Index... indices) {
  i64 offset = 0;
  [[maybe_unused]] int axis = 0;
  ((offset = offset * tensor.sizes[axis] + position(indices, tensor.sizes[axis]), ++axis), ...);
  return tensor.gradient + offset;
}

}  // namespace flash_ck::mod

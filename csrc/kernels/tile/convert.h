// Conversions between float and the storage formats. All round to nearest even.
#pragma once

#include "arch/arch.h"

namespace flash_ck {

// Both fp8 dialects have three bits of mantissa. They differ in their exponent's bias and in where NaN is.
template <class T>
struct Fp8 {
  static constexpr bool kFnuz = kSame<T, e4m3fnuz>;
  static constexpr float kLargest = kFnuz ? 240 : 448;
  static constexpr int kBias = kFnuz ? 8 : 7;
  static constexpr u8 kNan = kFnuz ? 0x80 : 0x7f;

  static DEVICE float widen(u32 bits) {
    const bool nan = (kFnuz ? bits : bits & 0x7f) == kNan;
    return widen_f16(nan ? 0x7e00 : (bits & 0x80) << 8 | (bits & 0x7f) << 7) * (1 << (15 - kBias));
  }

  // Saturates.
  static DEVICE u8 narrow(float x) {
    if (x != x) return kNan;
    constexpr float kSmallestNormal = 1.0f / (1 << (kBias - 1)), kSubnormalStep = kSmallestNormal / 8;
    const float size = min(magnitude(x), kLargest);
    const u32 bits = bit_cast<u32>(size);
    const u32 subnormal = bit_cast<u32>(size + kSubnormalStep * (1 << 23)) & 0xf;
    const u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - kBias) << 3);
    const u32 rounded = size < kSmallestNormal ? subnormal : normal;
    return kFnuz && rounded == 0 ? 0 : rounded | (bit_cast<u32>(x) >> 24 & 0x80);
  }
};

template <class T>
DEVICE float to_float(T x) {
  if constexpr (kSame<T, float>)
    return x;
  else if constexpr (kSame<T, bf16>)
    return bit_cast<float>(u32(x.bits) << 16);
  else if constexpr (kSame<T, f16>)
    return widen_f16(x.bits);
  else
    return Fp8<T>::widen(x.bits);
}

template <class T>
DEVICE T from_float(float x) {
  if constexpr (kSame<T, float> || kSame<T, double>)
    return x;
  else if constexpr (sizeof(T) == 2)
    return {u16(pack<T>(x, 0))};
  else
    return {Fp8<T>::narrow(x)};
}

// Element i of a run of T that was loaded as words.
template <class T, class Run>
DEVICE float element_of(const Run& words, int i) {
  if constexpr (kSame<T, float>)
    return bit_cast<float, u32>(words[i]);
  else if constexpr (kSame<T, bf16>)
    return bit_cast<float, u32>(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
  else
    return widen_f16(words[i / 2] >> i % 2 * 16);
}

// Word i of the values `value(0)`, `value(1)`, ... as T.
template <class T, class Value>
DEVICE u32 pack_word(int i, Value value) {
  if constexpr (kSame<T, float>)
    return bit_cast<u32, float>(value(i));
  else if constexpr (sizeof(T) == 2)
    return pack<T>(value(2 * i), value(2 * i + 1));
  else
    return pack_fp8(value(4 * i), value(4 * i + 1), value(4 * i + 2), value(4 * i + 3));
}

template <class T>
constexpr bool kRoundsInSoftware = kSame<T, bf16> && !kConvertsBf16;

// To bf16, without the test for NaN, which only a NaN whose mantissa is all ones needs: its carry would reach the sign.
DEVICE u32 rounded_to_high_half(float x) { return bit_cast<u32>(x) + 0x7fff + (bit_cast<u32>(x) >> 16 & 1); }

// `pack_word` for a product's operand.
template <class T, class Value>
DEVICE u32 pack_operand_word(int i, Value value) {
  if constexpr (kRoundsInSoftware<T>)
    return permute_bytes<0x7632>(rounded_to_high_half(value(2 * i)), rounded_to_high_half(value(2 * i + 1)));
  else
    return pack_word<T>(i, value);
}

// The low or the high two fp8 values of a word, as a pair of T. Exact.
template <class T, class From, bool kHigh>
DEVICE u32 widen_fp8(u32 word) {
  if constexpr (kSame<From, NativeFp8>)
    return widen_native_fp8<T, kHigh>(word);
  else
    return pack<T>(Fp8<From>::widen(word >> (kHigh ? 16 : 0) & 0xff),
                   Fp8<From>::widen(word >> (kHigh ? 24 : 8) & 0xff));
}

// All eight values of two words.
template <class T, class From>
DEVICE Words<4> widen_fp8(u32 first, u32 second) {
  return Words<4>{widen_fp8<T, From, false>(first), widen_fp8<T, From, true>(first), widen_fp8<T, From, false>(second),
                  widen_fp8<T, From, true>(second)};
}

template <class From>
DEVICE Words<4> widen_fp8_to_floats(u32 word) {
  auto bits = [&](int i) { return bit_cast<u32>(Fp8<From>::widen(word >> 8 * i & 0xff)); };
  return Words<4>{bits(0), bits(1), bits(2), bits(3)};
}

// Transposes a 4 x 4 matrix of bytes.
DEVICE Words<4> transpose_bytes(const Words<4>& rows) {
  const u32 a = permute_bytes<0x5140>(rows[0], rows[1]), b = permute_bytes<0x7362>(rows[0], rows[1]);
  const u32 c = permute_bytes<0x5140>(rows[2], rows[3]), d = permute_bytes<0x7362>(rows[2], rows[3]);
  return Words<4>{permute_bytes<0x5410>(a, c), permute_bytes<0x7632>(a, c), permute_bytes<0x5410>(b, d),
                  permute_bytes<0x7632>(b, d)};
}

}  // namespace flash_ck

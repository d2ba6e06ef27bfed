// The little that the kernels would take from a standard library.
#pragma once

#include "arch/language.h"
#include "sizes.h"

namespace flash_ck {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

// Storage formats. Arithmetic is in float.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};
struct e4m3fnuz {
  u8 bits;
};

// Floats whose products may round them to 11 bits. Memory and registers hold plain floats.
struct tf32 {
  u32 bits;
};

// Stands for a tensor that a call does not have, or a buffer that a kernel does not need.
struct None {};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;
template <class T>
constexpr bool kPresent = !kSame<T, None>;

template <bool kCondition, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool kCondition, class A, class B = None>
using If = typename Choice<kCondition, A, B>::Type;

template <class T>
struct Unreferenced {
  using Type = T;
};
template <class T>
struct Unreferenced<T&> {
  using Type = T;
};
template <class T>
using Plain = typename Unreferenced<T>::Type;

template <class To, class From>
DEVICE constexpr To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

template <class T>
DEVICE constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
DEVICE constexpr T max(T a, T b) {
  return a < b ? b : a;
}
template <class T>
DEVICE constexpr T clamp(T x, T low, T high) {
  return min(max(x, low), high);
}
DEVICE constexpr int ceil_div(int a, int b) { return (u32(a) + b - 1) / u32(b); }
DEVICE constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000u);
constexpr float kLog2e = 1.44269504f, kLn2 = 0.69314718f, kTwoPi = 6.28318531f;

template <int kCount>
using Words = Vector<u32, kCount>;

// The half-open interval [begin, end).
struct Range {
  int begin, end;

  DEVICE bool empty() const { return end <= begin; }
  DEVICE int size() const { return max(end - begin, 0); }
  DEVICE bool contains(int i) const { return (begin <= i) & (i < end); }
  DEVICE bool contains(Range other) const { return begin <= other.begin && other.end <= end; }
  DEVICE Range operator&(Range other) const { return {max(begin, other.begin), min(end, other.end)}; }
  DEVICE Range operator-(int shift) const { return {begin - shift, end - shift}; }
  // The tiles of `size` that it touches.
  DEVICE Range tiles(int size) const {
    return empty() ? Range{0, 0} : Range{int(u32(begin) / size), ceil_div(end, size)};
  }
};

// A product adds rows x columns to an accumulator, in which a lane holds few rows and many columns. Which of the
// instruction's A and B that makes each operand is the architecture's business.
enum class Side { kRows, kColumns };

}  // namespace flash_ck

// A user's mask function on a whole tile at once.
//
// Its terms, the parts that depend on the query alone or on the key alone, are computed for each token, so their
// extremes in a tile are exact. The rest of the function runs on intervals. Where those say too little, any value is
// possible, and the tile's scores are tested one by one.
#pragma once

#include "attention/mod_math.h"

namespace flash_ck {

// Floats that are not both finite stand for any float, and NaN too.
template <class T>
struct Bounds {
  T least, most;

  DEVICE bool is_point() const { return least == most; }
  DEVICE float reach() const { return magnitude(float(least)) + magnitude(float(most)); }
};

// A token's terms, as integers in the order of their values.
template <int kCount>
struct Terms {
  i64 values[max(kCount, 1)];
};

// The lister's form of a mask function.
struct NoBounds {
  static constexpr int kTerms = 0;  // on either side
  static constexpr bool kReadsHead = false;
  static DEVICE Terms<kTerms> query_terms(int batch, int head, int query, const Captured* captured);
  static DEVICE Terms<kTerms> key_terms(int batch, int head, int key, const Captured* captured);
  static DEVICE Bounds<bool> visible(const Extremes* of_queries, const Extremes* of_keys, const Captured* captured) {
    return {true, true};
  }
};

namespace bounds {

template <class T>
DEVICE Bounds<T> any() {
  if constexpr (kSame<T, float>)
    return {-kInfinity, kInfinity};
  else if constexpr (kSame<T, bool>)
    return {false, true};
  else
    return {T(1ull << (mod::kBits<T> - 1)), T(~0ull >> (65 - mod::kBits<T>))};
}

template <class T>
DEVICE Bounds<T> none() {
  return {any<T>().most, any<T>().least};
}

// Of a result that is no larger than `reach`, unless that leaves room for an overflow.
template <class T>
DEVICE Bounds<T> within(float reach, T least, T most) {
  constexpr float kLimit = kSame<T, float> ? 0x1p127f : 0.999f * (1ull << (mod::kBits<T> - 1));
  return reach < kLimit ? Bounds<T>{least, most} : any<T>();
}

template <class T>
DEVICE Bounds<T> of(T least, T most) {
  const Bounds<T> x{least, most};
  return kSame<T, float> && !(x.reach() < kInfinity) ? any<T>() : x;
}
template <class T>
DEVICE Bounds<T> of(T x) {
  return of(x, x);
}

DEVICE int flip_if_negative(int bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }
template <class T>
DEVICE i64 ordered(T x) {
  if constexpr (kSame<T, float>)
    return flip_if_negative(bit_cast<int>(x));
  else
    return x;
}
template <class T>
DEVICE Bounds<T> term(Extremes x) {
  if constexpr (kSame<T, float>)
    return of(bit_cast<float>(flip_if_negative(x.least)), bit_cast<float>(flip_if_negative(x.most)));
  else
    return {T(x.least), T(x.most)};
}

template <class T>
DEVICE Bounds<T> either(Bounds<T> a, Bounds<T> b) {
  return {min(a.least, b.least), max(a.most, b.most)};
}
template <class T>
DEVICE Bounds<T> where(Bounds<bool> condition, Bounds<T> a, Bounds<T> b) {
  return condition.least ? a : condition.most ? either(a, b) : b;
}

template <class T>
DEVICE Bounds<T> add(Bounds<T> a, Bounds<T> b) {
  return within(a.reach() + b.reach(), mod::add(a.least, b.least), mod::add(a.most, b.most));
}
template <class T>
DEVICE Bounds<T> subtract(Bounds<T> a, Bounds<T> b) {
  return within(a.reach() + b.reach(), mod::subtract(a.least, b.most), mod::subtract(a.most, b.least));
}
template <class T>
DEVICE Bounds<T> multiply(Bounds<T> a, Bounds<T> b) {
  auto times = [&](T x) {
    const T first = mod::multiply(x, b.least), last = mod::multiply(x, b.most);
    return Bounds<T>{min(first, last), max(first, last)};
  };
  const Bounds<T> corners = either(times(a.least), times(a.most));
  return within(a.reach() * b.reach(), corners.least, corners.most);
}
template <class T>
DEVICE Bounds<T> negate(Bounds<T> x) {
  return within(x.reach(), mod::negate(x.most), mod::negate(x.least));
}
template <class T>
DEVICE Bounds<T> absolute(Bounds<T> x) {
  return within(x.reach(), max(max(x.least, mod::negate(x.most)), T(0)), max(mod::negate(x.least), x.most));
}
template <class T>
DEVICE Bounds<T> minimum(Bounds<T> a, Bounds<T> b) {
  return of(min(a.least, b.least), min(a.most, b.most));
}
template <class T>
DEVICE Bounds<T> maximum(Bounds<T> a, Bounds<T> b) {
  return of(max(a.least, b.least), max(a.most, b.most));
}

// `function(a, b)` never falls as a rises, if b is positive.
template <class T, class Function>
DEVICE Bounds<T> rising(Bounds<T> a, Bounds<T> b, Function function) {
  return b.is_point() && b.least > 0 ? Bounds<T>{function(a.least, b.least), function(a.most, b.least)} : any<T>();
}
template <class T>
DEVICE Bounds<T> floor_divide(Bounds<T> a, Bounds<T> b) {
  return rising(a, b, [](T x, T y) { return mod::floor_divide(x, y); });
}
template <class T>
DEVICE Bounds<T> truncate_divide(Bounds<T> a, Bounds<T> b) {
  return rising(a, b, [](T x, T y) { return mod::truncate_divide(x, y); });
}
template <class T>
DEVICE Bounds<T> shift_right(Bounds<T> a, Bounds<T> b) {
  return rising(a, b, [](T x, T y) { return mod::shift_right(x, y); });
}
DEVICE Bounds<float> floor(Bounds<float> x) { return {floor_of(x.least), floor_of(x.most)}; }

template <class T>
DEVICE Bounds<bool> less(Bounds<T> a, Bounds<T> b) {
  return {a.most < b.least, a.least < b.most};
}
template <class T>
DEVICE Bounds<bool> at_most(Bounds<T> a, Bounds<T> b) {
  return {a.most <= b.least, a.least <= b.most};
}
DEVICE Bounds<bool> bit_and(Bounds<bool> a, Bounds<bool> b) { return minimum(a, b); }
DEVICE Bounds<bool> bit_or(Bounds<bool> a, Bounds<bool> b) { return maximum(a, b); }
template <class T>
DEVICE Bounds<bool> equal(Bounds<T> a, Bounds<T> b) {
  return bit_and(at_most(a, b), at_most(b, a));
}
template <class T>
DEVICE Bounds<bool> unequal(Bounds<T> a, Bounds<T> b) {
  return bit_or(less(a, b), less(b, a));
}

template <class To, class From>
DEVICE Bounds<To> cast(Bounds<From> x) {
  if constexpr (kSame<To, bool>)
    return unequal(x, of(From(0)));
  else if constexpr (kSame<From, i64> && kSame<To, int>)
    return within(x.reach(), To(x.least), To(x.most));
  else
    return {mod::cast<To>(x.least), mod::cast<To>(x.most)};
}

template <class T, class Read>
DEVICE Bounds<T> over_box(Read read) {
  return of<T>(read());
}
template <class T, class Read, class Index, class... Later>
DEVICE Bounds<T> over_box(Read read, Bounds<Index> axis, Bounds<Later>... later) {
  auto from = [&](Index i) { return over_box<T>([&](auto... rest) { return read(i, rest...); }, later...); };
  Bounds<T> found = none<T>();
  NO_UNROLL
  for (int step = 0; step <= axis.most - axis.least; ++step) found = either(found, from(axis.least + step));
  return found;
}

// One thread reads them all, so this is for tables of blocks and of distances.
template <class T, class Stored, class... Index>
DEVICE Bounds<T> load(const Captured& tensor, Bounds<Index>... indices) {
  constexpr float kMostElements = 384;
  if (((float(u64(indices.most) - u64(indices.least)) + 1) * ...) > kMostElements) return any<T>();
  return over_box<T>([&](auto... index) { return mod::load<Stored>(tensor, index...); }, indices...);
}

}  // namespace bounds
}  // namespace flash_ck

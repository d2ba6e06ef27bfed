// The simulator's number formats and matrix product, and its count of LDS cycles.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <vector>

#include "runtime.h"

namespace flash_ck::sim {
namespace {

struct Shape {
  int exponent_bits, mantissa_bits, bias;
  unsigned largest, nan;  // bit patterns

  unsigned sign() const { return 1u << (exponent_bits + mantissa_bits); }
  bool has_infinity() const { return sign() > 0x80; }
};

constexpr Shape kShapes[] = {
    {5, 10, 15, 0x7bff, 0x7fff}, {8, 7, 127, 0x7f7f, 0x7fc0}, {4, 3, 7, 0x7e, 0x7f}, {4, 3, 8, 0x7f, 0x80}};

std::vector<float> tabulate(const Shape& shape) {
  std::vector<float> values(2 * shape.sign());
  for (unsigned bits = 0; bits < values.size(); ++bits) {
    const unsigned size = bits % shape.sign(), one = 1u << shape.mantissa_bits;
    const int exponent = size / one;
    float value =
        std::ldexp(size % one + (exponent ? one : 0), std::max(exponent, 1) - shape.bias - shape.mantissa_bits);
    if (size > shape.largest) value = shape.has_infinity() && size == shape.largest + 1 ? INFINITY : NAN;
    values[bits] = bits == shape.nan ? NAN : bits >= shape.sign() ? -value : value;
  }
  return values;
}

bool counting;
struct {
  unsigned long phases, cycles;
} lds_counts[2];  // by Access

}  // namespace

const float* values_of(Format format) {
  static const std::array tables{tabulate(kShapes[0]), tabulate(kShapes[1]), tabulate(kShapes[2]),
                                 tabulate(kShapes[3])};
  return tables[static_cast<int>(format)].data();
}

unsigned round_to(Format format, float x, bool saturate) {
  const Shape& shape = kShapes[static_cast<int>(format)];
  if (std::isnan(x)) return shape.nan;
  const int exponent = std::max(static_cast<int>(std::bit_cast<unsigned>(x) >> 23 & 0xff) - 127, 1 - shape.bias);
  const double steps = std::nearbyint(std::ldexp(std::fabs(static_cast<double>(x)), shape.mantissa_bits - exponent));
  unsigned size = std::isinf(x) ? shape.sign()
                                : ((exponent + shape.bias - 1) << shape.mantissa_bits) + static_cast<unsigned>(steps);
  if (size > shape.largest) {
    if (!saturate && !shape.has_infinity()) return shape.nan;
    size = shape.largest + !saturate;
  }
  const unsigned bits = size | (std::signbit(x) ? shape.sign() : 0);
  return bits == shape.nan ? 0 : bits;  // e4m3fnuz has no -0
}

void multiply(int m, int n, int k, const float* __restrict a, const float* __restrict b, float* __restrict d) {
  constexpr int kLanes = 8;  // every instruction's n is a multiple
  for (int i = 0; i < m; ++i) {
    for (int first = 0; first < n; first += kLanes) {
      using Row = float __attribute__((vector_size(kLanes * sizeof(float)), aligned(4)));
      Row sums{};
      for (int depth = 0; depth < k; ++depth)
        sums += a[i * k + depth] * *reinterpret_cast<const Row*>(b + depth * n + first);
      *reinterpret_cast<Row*>(d + i * n + first) += sums;
    }
  }
}

void multiply_short(int m, int n, int k, const float* a, const float* b, float* d) {
  constexpr int kBits = 14;
  for (int i = 0; i < m * n; ++i) {
    auto term = [&](int depth) { return depth < 0 ? d[i] : a[i / n * k + depth] * b[depth * n + i % n]; };
    float largest = 0, sum = 0;
    for (int depth = -1; depth < k; ++depth) largest = std::max(largest, std::fabs(term(depth)));
    int exponent;
    std::frexp(largest, &exponent);
    const float step = std::ldexp(1.0f, std::max(exponent - kBits, -126)), steps = 1 / step;
    for (int depth = -1; depth < k; ++depth) sum += std::trunc(term(depth) * steps);
    d[i] = sum * step;
  }
}

void multiply_truncating(int m, int n, int k, const float* a, const float* b, float* d) {
  constexpr unsigned long kLostBits = (1ul << 29) - 1;  // of a double, in a float
  for (int i = 0; i < m * n; ++i) {
    double sum = d[i];
    for (int depth = 0; depth < k; ++depth) sum += double(a[i / n * k + depth]) * b[depth * n + i % n];
    d[i] = std::bit_cast<double>(std::bit_cast<unsigned long>(sum) & ~kLostBits);
  }
}

bool counts_banks() { return counting; }

void count_lds(Access access, int phases, int cycles) {
  lds_counts[int(access)].phases += phases;
  lds_counts[int(access)].cycles += cycles;
}

// Starts or stops the counting, and gives the totals so far, of reads and then of writes: the cycles that they would
// take without bank conflicts, and with them.
extern "C" void flash_ck_count_banks(bool on, unsigned long* totals) {
  for (auto& counts : lds_counts) {
    *totals++ = counts.phases;
    *totals++ = counts.cycles;
    counts = {};
  }
  counting = on;
}

}  // namespace flash_ck::sim

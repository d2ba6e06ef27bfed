#include "binding/python/layout.h"

#include <stdexcept>
#include <type_traits>

#include "fields.h"

namespace flash_ck::binding {
namespace {

// A leaf is what Python packs as one value.
template <class T>
constexpr const char* kFormat = std::is_pointer_v<T>           ? "P"
                                : std::is_same_v<T, int>       ? "i"
                                : std::is_same_v<T, unsigned>  ? "I"
                                : std::is_same_v<T, i64>       ? "q"
                                : std::is_same_v<T, float>     ? "f"
                                : std::is_same_v<T, TensorMap> ? "128s"
                                                               : nullptr;
template <class T>
concept Leaf = std::is_scalar_v<T> || std::is_same_v<T, TensorMap>;

template <class T>
constexpr std::size_t listed_leaves(const T& value) {
  if constexpr (Leaf<T>) {
    static_assert(kFormat<T> != nullptr, "a field of params.h has a type that kFormat lacks");
    return 1;
  } else if constexpr (std::is_array_v<T>) {
    return std::extent_v<T> * listed_leaves(value[0]);
  } else {
    std::size_t count = 0;
    for_each_member<T>([&](const char*, auto member) { count += listed_leaves(value.*member); });
    return count;
  }
}

// With its inner braces left out, an aggregate takes one initialiser for each leaf, and no more.
struct AnyLeaf {
  template <Leaf T>
  operator T() const;
};
template <class T, std::size_t... kIndices>
constexpr bool takes_initialisers(std::index_sequence<kIndices...>) {
  return requires { T{(void(kIndices), AnyLeaf{})...}; };
}

template <class T>
void flatten(const T& value, const std::string& name, const char* base, std::vector<Field>& leaves) {
  const std::string prefix = name.empty() ? name : name + ".";
  if constexpr (Leaf<T>) {
    leaves.emplace_back(name, reinterpret_cast<const char*>(&value) - base, kFormat<T>);
  } else if constexpr (std::is_array_v<T>) {
    for (std::size_t i = 0; i < std::extent_v<T>; ++i) flatten(value[i], prefix + std::to_string(i), base, leaves);
  } else {
    static_assert(!takes_initialisers<T>(std::make_index_sequence<listed_leaves(T{}) + 1>{}),
                  "a field of params.h is declared in a way that setup.py cannot read");
    for_each_member<T>([&](const char* field, auto member) { flatten(value.*member, prefix + field, base, leaves); });
  }
}

template <class Params>
Layout layout_of() {
  static const Params params{};  // whose padding is zeros too
  std::vector<Field> leaves;
  flatten(params, "", reinterpret_cast<const char*>(&params), leaves);
  return {std::string(reinterpret_cast<const char*>(&params), sizeof params), leaves};
}

}  // namespace

Layout layout(const std::string& name) {
  if (name == "AttentionParams") return layout_of<AttentionParams>();
  if (name == "HopperParams") return layout_of<HopperParams>();
  if (name == "CombineParams") return layout_of<CombineParams>();
  if (name == "AppendParams") return layout_of<AppendParams>();
  if (name == "FillScoresParams") return layout_of<FillScoresParams>();
  if (name == "SumScoresParams") return layout_of<SumScoresParams>();
  if (name == "OrderOffsetsParams") return layout_of<OrderOffsetsParams>();
  if (name == "RefineDeltaParams") return layout_of<RefineDeltaParams>();
  if (name == "BlockScoresParams") return layout_of<BlockScoresParams>();
  if (name == "SinkGradientParams") return layout_of<SinkGradientParams>();
  if (name == "BlockTableParams") return layout_of<BlockTableParams>();
  throw std::invalid_argument("no kernel takes a parameter struct named " + name);
}

}  // namespace flash_ck::binding

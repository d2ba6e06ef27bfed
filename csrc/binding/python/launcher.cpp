#include "binding/python/launcher.h"

#include <pybind11/stl.h>

#include <cstdlib>
#include <numeric>

#include "binding/plan/bias.h"
#include "binding/python/calls.h"

namespace flash_ck::binding {
namespace {

using namespace py::literals;

Kernels kernels_of(const py::dict& loaded) {
  auto entry = [&](const char* role) {
    if (!loaded.contains(role)) return Entry{};
    return std::make_from_tuple<Entry>(loaded[role].cast<std::pair<std::shared_ptr<Kernel>, int>>());
  };
  return {entry("main"),          entry("combine"), entry("lister"),     entry("order_offsets"), entry("prepare"),
          entry("prepare_ahead"), entry("finish"),  entry("block_bias"), entry("fill_dbias"),    entry("sum_dbias")};
}

// What a call's tensors lie like, as far as kernels are compiled for it. These are fields of a Problem.
struct Layouts {
  bool blocked_bias, aligned_bias, aligned_mask, column_major_values, shared_values;
  char key_load_bytes, value_load_bytes;

  Layouts() = default;
  Layouts(const Attention& call, bool shared_values, bool blocked_bias)
      : blocked_bias(blocked_bias),
        aligned_bias(blocked_bias || has_aligned_runs(call.bias)),
        aligned_mask(has_aligned_runs(call.attn_mask)),
        column_major_values(call.transposes_values()),
        shared_values(shared_values),
        key_load_bytes(load_bytes(call.k)),
        value_load_bytes(column_major_values ? kCellBytes : load_bytes(call.v)) {}

  py::dict fields() const {
    return py::dict("_blocked_bias"_a = blocked_bias, "aligned_bias"_a = aligned_bias, "aligned_mask"_a = aligned_mask,
                    "column_major_values"_a = column_major_values, "shared_values"_a = shared_values,
                    "key_load_bytes"_a = int(key_load_bytes), "value_load_bytes"_a = int(value_load_bytes));
  }
};

}  // namespace

// One call of attention on its way: it supplies the planner, and owns what the launches will use.
class Launcher::Call : public Supplier {
 public:
  Call(Launcher& launcher, py::handle call)
      : record(call), attention(attention_of(record, params_)), gpu(launcher.gpu_), launcher_(launcher) {
    gpu.spare_units = std::clamp<i64>(record.number<"sm_margin", i64>(), 0, gpu.units - 1);
    gpu.units -= gpu.spare_units;
  }

  // A call that has `qv` is taken only once q begins with it.
  bool conforms() const { return attention.conforms() && !record.tensor<"qv">(); }

  // Comes before planning.
  void begin(Op op, bool sums_dbias = false) {
    const Attention& call = attention;
    const bool has_qv = bool(record.tensor<"qv">());
    const bool aliased =
        op == Op::kForward && !has_qv && call.k.size(-1) > kNarrowHeadDim && are_leading_columns(call.v, call.k);
    launcher_.relocate(record);
    layouts_ = Layouts(call, has_qv || aliased, op != Op::kJvp && blocks_bias(call, sums_dbias, gpu));
    if (aliased) record.tensor<"k">().drop_leading_columns(call.v.size(-1));
    fill_features(record, params_, [&](py::handle object) { return launcher_.read(object); });
    record.add_features(signature);
    signature.add(layouts_, short(call.q.size(-1)), short(call.v.size(-1)), call.q.size(-2) / call.k.size(-2),
                  call.block_table ? call.k.size(-3) : 0, params_.window_right >= 0, window_class(params_),
                  call.is_batch_invariant());
    // Only fp32 pays for a look at torch's setting.
    if (call.q.itemsize == 4) signature.add(tf32_ = launcher_.catalogue_.attr("allows_tf32")().cast<bool>());
    for (const char* variable : {"FLASH_CK_PIPELINE", "FLASH_CK_TUNING_FILE"}) {
      const char* value = std::getenv(variable);
      signature.add_text(value ? value : "");
    }
  }

  const Tiles& tiles(Op op, Queries queries) override { return chosen(op, queries).tiles; }

  const Kernels& kernels(Op op, Queries queries) override {
    Choice& choice = chosen(op, queries);
    if (!choice.kernels.main.kernel) {
      auto loaded = kernels_of(launcher_.catalogue_.attr("load")(choice.solution));
      if (!choice.kernels.main.kernel) choice.kernels = std::move(loaded);  // another thread may have been quicker
    }
    for (const py::handle launched : launcher_.records_) launched.attr("append")(choice.solution);
    return choice.kernels;
  }

  const Entry& random_bytes_kernel() override {
    return held_.emplace_back(Op{}, Queries{-1}, launcher_.helper(Key().add('r'), "random_bytes")).choice->kernels.main;
  }

  std::array<void*, 3> workspaces(const std::array<i64, 3>& bytes) override {
    auto padded = [](i64 size) { return ceil_div(size, 256) * 256; };
    auto allocate = [&](i64 size) { return launcher_.read(workspaces_.emplace_back(launcher_.allocate_(size))).data; };
    std::array<void*, 3> pointers{};
    void* next = separate_workspaces ? nullptr : allocate(padded(bytes[0]) + padded(bytes[1]) + padded(bytes[2]));
    for (int i = 0; i < 3 && bytes[i] > 0; ++i) {
      pointers[i] = separate_workspaces ? allocate(bytes[i]) : next;
      next = static_cast<char*>(pointers[i]) + padded(bytes[i]);
    }
    return pointers;
  }

 private:
  AttentionParams params_{};

 public:
  Record<Attention> record;
  const Attention attention;
  Gpu gpu;  // without the units that the call leaves free
  Key signature;
  std::function<void(py::dict&)> own_fields;  // of the Problem, for what the caller added to the signature

 private:
  struct Held {
    Op op;
    Queries queries;
    std::shared_ptr<Choice> choice;
    Held(Op op, Queries queries, std::shared_ptr<Choice> choice)
        : op(op), queries(queries), choice(std::move(choice)) {}
  };

  Choice& chosen(Op op, Queries queries) {
    for (const Held& held : held_) {
      if (held.op == op && held.queries == queries) return *held.choice;
    }
    const i64 seqlen_q = query_class(queries.longest), seqlen_k = fine_key_class(attention.longest_k());
    const bool many = attention.has_many_sequences(gpu.units);
    auto make = [&] {
      py::dict fields = layouts_.fields();
      fields["seqlen_q"] = seqlen_q;
      fields["seqlen_k"] = seqlen_k;
      fields["_window"] = window_class(params_);
      fields["_most_rows"] = queries.most_rows;
      fields["op"] = op == Op::kForward ? "fwd" : op == Op::kSplitForward ? "splitkv" : op == Op::kJvp ? "jvp" : "bwd";
      fields["tf32"] = tf32_;
      fields["split_heads"] = op == Op::kSplitBackward;
      if (own_fields) own_fields(fields);
      const py::tuple found =
          launcher_.catalogue_.attr("choose")(record.object(), fields, attention.is_batch_invariant(), many);
      return Choice{found[1].cast<Tiles>(), found[0]};
    };
    Key key = signature;
    key.add(op, seqlen_q, seqlen_k, many, queries.most_rows);
    return *held_.emplace_back(op, queries, launcher_.choice(key, make)).choice;
  }

  Launcher& launcher_;
  Layouts layouts_;
  bool tf32_ = false;
  std::vector<Held> held_;
  std::vector<py::object> workspaces_;
};

Launcher::Launcher(const Gpu& gpu, py::object catalogue, py::object stream, py::object allocate, py::object address_of)
    : gpu_(gpu),
      catalogue_(catalogue),
      stream_(stream),
      allocate_(allocate),
      address_of_(address_of),
      records_(catalogue.attr("records")) {}

bool Launcher::forward(py::handle attention, py::handle out, py::handle lse, py::handle random_bytes, bool as_it_is) {
  Call call(*this, attention);
  const Tensor written[] = {read(out), read(lse), read(random_bytes)};
  if (!as_it_is && !(call.conforms() && load_bytes(written[0]) == kCellBytes)) return false;
  call.begin(Op::kForward);
  Plan plan(call.gpu);
  plan_forward(plan, call, call.attention, {written[0], written[1], written[2]});
  run(plan);
  return true;
}

bool Launcher::backward(py::handle attention, py::handle given, bool as_it_is) {
  Call call(*this, attention);
  Record<Gradients> record(given);
  const Gradients gradients = gradients_of(record);
  // Atomic additions have no order, so a deterministic pass stores a term for each score.
  const bool sums_dbias = gradients.dbias && is_broadcast(call.attention, gradients.dbias) && !gradients.deterministic;
  if (!as_it_is) {
    const auto rows = {&gradients.out, &gradients.dout, &gradients.dq, &gradients.dk, &gradients.dv};
    if (!call.conforms() ||
        !std::ranges::all_of(rows, [](const Tensor* tensor) { return load_bytes(*tensor) == kCellBytes; }))
      return false;
  }
  relocate(record);
  call.begin(Op::kBackward, sums_dbias);
  int slot = 0;
  for (const py::handle gradient : record.get<"dcaptured">())
    call.attention.params.captured[slot++ % Captured::kMaxTensors].gradient = read(gradient).pointer<float>();
  call.signature.add(gradients.deterministic, bool(gradients.dbias), sums_dbias);
  call.own_fields = [&](py::dict& fields) {
    fields["deterministic"] = gradients.deterministic;
    if (gradients.dbias) fields["bias_gradient"] = sums_dbias ? "summed" : "stored";
  };
  Plan plan(call.gpu);
  plan_backward(plan, call, call.attention, gradients);
  run(plan);
  return true;
}

void Launcher::jvp(py::handle attention, py::handle out, py::handle lse, py::handle given) {
  Call call(*this, attention);
  Record<Tangents> record(given);
  relocate(record);
  const Tangents tangents{record.tensor<"q">(),    record.tensor<"k">(),   record.tensor<"v">(),
                          record.tensor<"bias">(), record.tensor<"out">(), record.tensor<"lse">()};
  call.begin(Op::kJvp);
  const bool aligned_bias = has_aligned_runs(call.attention.bias) && has_aligned_runs(tangents.bias);
  record.add_features(call.signature.add(aligned_bias));
  call.own_fields = [&](py::dict& fields) {
    fields["aligned_bias"] = aligned_bias;
    fields["q_tangent"] = bool(tangents.q);
    fields["k_tangent"] = bool(tangents.k);
    fields["v_tangent"] = bool(tangents.v);
    fields["bias_tangent"] = bool(tangents.bias);
  };
  Plan plan(call.gpu);
  plan_jvp(plan, call, call.attention, read(out), read(lse), tangents);
  run(plan);
}

bool Launcher::append(py::handle given, py::handle rotated_q) {
  Record<Append> record(given);
  const Append call = append_of(record);
  if (!call.conforms()) return false;
  relocate(record);
  Key key;
  key.add('a', call.k.size(-1), call.v.size(-1), call.rotary_cos.size(-1), record.number<"rotary_interleaved", bool>());
  record.add_features(key);
  Plan plan(gpu_);
  plan_append(plan, helper(key, "append", given)->kernels.main, call, read(rotated_q));
  run(plan);
  return true;
}

void Launcher::combine(py::handle out_partial, py::handle lse_partial, py::handle out, py::handle lse) {
  const Tensor parts = read(out_partial), whole = read(out);
  const CombineParams params{.out_partial = parts.by_token(),
                             .lse_partial = read(lse_partial).by_query(),
                             .out = whole.by_token(),
                             .lse = read(lse).by_query(),
                             .queries = {.tokens = int(whole.size(-3))},
                             .batch = int(whole.size(-4)),
                             .heads = int(whole.size(-2)),
                             .splits = int(parts.size(-5)),
                             .max_queries = int(whole.size(-3))};
  Plan plan(gpu_);
  plan_combine(plan, helper(Key().add('c', whole.dtype, whole.size(-1)), "combine", out)->kernels.main, params,
               params.batch, whole.size(-1));
  run(plan);
}

void Launcher::fill(py::handle given, float value, py::handle sums) {
  const Tensor out = read(given), terms = read(sums);
  const i64 elements = std::reduce(out.sizes, out.sizes + out.rank, i64{1}, std::multiplies());
  Plan plan(gpu_);
  plan_fill(plan, helper(Key().add('f', out.dtype), "fill", given)->kernels.main,
            {.out = {.data = out.data, .column = 1},
             .sums = {.data = terms.pointer<void>(), .column = 1},
             .shape = {1, 1, 1, elements},
             .copies = bool(terms),
             .value = value});
  run(plan);
}

void Launcher::refine_delta(py::handle given, py::handle magnified, py::handle dout, py::handle delta) {
  const Tensor out = read(given);
  const RefineDeltaParams params{.out = out.by_token(),
                                 .magnified = read(magnified).by_token(),
                                 .dout = read(dout).by_token(),
                                 .delta = read(delta).by_query(),
                                 .batch = int(out.size(-4)),
                                 .queries = int(out.size(-3)),
                                 .heads = int(out.size(-2)),
                                 .columns = int(out.size(-1))};
  Plan plan(gpu_);
  plan.add_waves(helper(Key().add('d'), "refine_delta")->kernels.main, params,
                 out.size(-4) * out.size(-3) * out.size(-2));
  run(plan);
}

void Launcher::sink_gradient(py::handle given, py::handle lse, py::handle delta, py::handle dsink) {
  const Tensor sink = read(given), stacked = read(lse), deltas = read(delta);
  Tensor plane = stacked;
  plane.sizes[0] = 1;
  const SinkGradientParams params{.sink = sink.by_head(),
                                  .dsink = read(dsink).by_head(),
                                  .lse = plane.by_query(),
                                  .delta = deltas.by_query(),
                                  .lse_remainder = stacked.pointer<float>() + stacked.strides[0],
                                  .batch = saturate(deltas.size(-3)),
                                  .queries = saturate(deltas.size(-1))};
  Plan plan(gpu_);
  plan.add(helper(Key().add('s', sink.dtype), "sink_gradient", given)->kernels.main, params, sink.size(-1));
  run(plan);
}

void Launcher::block_table(const std::vector<std::pair<py::handle, py::handle>>& lists, py::handle given) {
  const Tensor table = read(given);
  BlockTableParams params{.table = table.pointer<unsigned char>(),
                          .heads = saturate(table.size(-3)),
                          .rows = saturate(table.size(-2)),
                          .columns = saturate(table.size(-1))};
  for (std::size_t kind = 0; kind < std::min(lists.size(), std::size(params.lists)); ++kind) {
    const Tensor indices = read(lists[kind].second);
    params.lists[kind] = {read(lists[kind].first).by_query(), indices.by_score(), saturate(indices.size(-1))};
  }
  Plan plan(gpu_);
  plan.add(helper(Key().add('b'), "block_table")->kernels.main, params,
           table.size(-4) * table.size(-3) * table.size(-2));
  run(plan);
}

template <class Make>
std::shared_ptr<Launcher::Choice> Launcher::choice(const Key& key, Make make) {
  if (std::exchange(generation_, generation) != generation) choices_.clear();
  if (const auto found = choices_.find(key); found != choices_.end()) return found->second;
  const int made_in = generation;
  auto made = std::make_shared<Choice>(make());  // other threads may run meanwhile
  return made_in == generation ? choices_.try_emplace(key, made).first->second : made;
}

template <class... Arguments>
std::shared_ptr<Launcher::Choice> Launcher::helper(const Key& key, const char* name, Arguments... arguments) {
  return choice(key, [&] { return Choice{.kernels = kernels_of(catalogue_.attr(name)(arguments...))}; });
}

Tensor Launcher::read(py::handle object) const {
  Tensor tensor = read_tensor(object);
  relocate(object, tensor);
  return tensor;
}

void Launcher::relocate(py::handle object, Tensor& tensor) const {
  if (tensor && !address_of_.is_none()) tensor.data = reinterpret_cast<void*>(address_of_(object).cast<Address>());
}

template <class Kind>
void Launcher::relocate(Record<Kind>& record) const {
  if (address_of_.is_none()) return;
  for (int i = 0; i < record.size(); ++i) relocate(record.at(i), record.tensor_at(i));
}

// A launch blocks while the stream's queue is full, and a simulated one for as long as it runs.
void Launcher::run(Plan& plan) const {
  const auto stream = reinterpret_cast<Stream>(stream_().cast<Address>());
  const py::gil_scoped_release without_gil;
  plan.run(stream);
}

}  // namespace flash_ck::binding

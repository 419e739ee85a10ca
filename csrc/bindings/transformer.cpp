// Layers and their stack. Each Python-side struct keeps alive the arrays that the core's one views.
#include "../transformer.h"

#include <nanobind/stl/variant.h>

#include <algorithm>

#include "boundary.h"

namespace unmask {
namespace {

using RowArray = Array<const int64_t, 2>;
using Strided = nb::ndarray<nb::device::cpu>;  // whose first axis may skip other layers' shares
using Pair = std::tuple<PyMatrix, PyMatrix>;   // a way in and a way out
using MaybeVector = std::optional<Vector>;

constexpr const char* kMisfitNorm = "a norm does not fit the shape";

template <class Viewed>
std::optional<Viewed> view_of(const std::optional<Pair>& pair) {
  return pair ? std::optional(Viewed{std::get<0>(*pair).view, std::get<1>(*pair).view}) : std::nullopt;
}

// Whether `array` is [any][sizes...], and contiguous but for its first axis.
template <class... Sizes>
bool is_share(const Strided& array, Sizes... sizes) {
  if (array.ndim() == 0 || !has_shape(array, array.shape(0), sizes...)) return false;
  int64_t elements = 1;
  for (size_t axis = array.ndim(); axis-- > 1; elements *= array.shape(axis)) {
    if (array.shape(axis) > 1 && array.stride(axis) != elements) return false;
  }
  return array.shape(0) <= 1 || array.stride(0) >= elements;
}

struct PyAttention {
  int heads, kv_heads, head_dim;
  Strided cache;
  std::optional<float> scale;
  int rope;
  MaybeVector query_norm, key_norm;
  bool value_norm;
  int window;
  Kv kv;
  bool gated;

  SelfAttention view() const {
    require(is_size(heads) && is_size(kv_heads) && is_size(int64_t{std::max(heads, kv_heads)} * head_dim),
            "a dimension is out of range");
    const bool half = cache.dtype() == nb::dtype<Half>();
    require((half || cache.dtype() == nb::dtype<float>()) && is_share(cache, kv_heads, head_elements(head_dim)),
            "the cache does not fit the shape");
    return {
        .heads = heads,
        .kv_heads = kv_heads,
        .head_dim = head_dim,
        .cache = {cache.data(), static_cast<int64_t>(cache.shape(0)), static_cast<size_t>(cache.stride(0)), half},
        .scale = scale.value_or(1 / std::sqrt(static_cast<float>(head_dim))),
        .rope = rope,
        .query_norm = data_of(query_norm, head_dim, kMisfitNorm),
        .key_norm = data_of(key_norm, head_dim, kMisfitNorm),
        .value_norm = value_norm,
        .window = window,
        .kv = kv,
        .gated = gated,
    };
  }
};

struct PyDeltaRule {
  int key_heads, value_heads, key_dim, value_dim;
  PyMatrix rates;
  Array<const float, 2> convolution;
  Vector decay_shifts, decay_rates, norm;
  Strided states;

  DeltaRule view() const {
    require(is_size(key_heads) && is_size(value_heads) && is_size(int64_t{key_heads} * key_dim) &&
                is_size(int64_t{value_heads} * value_dim) && is_size(convolution.shape(0)),
            "a dimension is out of range");
    const char* complaint = "the decays do not fit the heads";
    DeltaRule rule{
        .key_heads = key_heads,
        .value_heads = value_heads,
        .key_dim = key_dim,
        .value_dim = value_dim,
        .taps = static_cast<int>(convolution.shape(0)),
        .rates = rates.view,
        .convolution = convolution.data(),
        .decay_shifts = data_of(decay_shifts, value_heads, complaint),
        .decay_rates = data_of(decay_rates, value_heads, complaint),
        .norm = data_of(norm, value_dim, kMisfitNorm),
        .states = {},
    };
    require(has_shape(convolution, rule.taps, rule.channels()), "the convolution does not fit the heads");
    require(states.dtype() == nb::dtype<float>() && is_share(states, rule.state_elements()),
            "the states do not fit the shape");
    rule.states = {static_cast<float*>(states.data()), static_cast<int64_t>(states.shape(0)),
                   static_cast<size_t>(states.stride(0))};
    return rule;
  }
};

using PyApart = std::tuple<Vector, Vector, Vector, Vector, Vector>;  // in the order of Experts::Apart

struct PyExperts {
  PyMatrix router;
  MaybeVector preferences;
  std::vector<Pair> mlps;
  int chosen, groups, chosen_groups;
  float scale;
  bool normalised;
  std::optional<PyMatrix> mlp_gate;
  std::optional<PyApart> apart;

  Experts view(int hidden) const {
    const int count = static_cast<int>(mlps.size());
    const float* bias = data_of(preferences, count, "preferences do not fit the experts");
    Experts experts{router.view, bias, {}, chosen, groups, chosen_groups, scale, normalised};
    for (const auto& [gate_up, down] : mlps) experts.mlps.push_back({gate_up.view, down.view});
    if (mlp_gate) experts.mlp_gate = mlp_gate->view;
    if (apart) {
      const auto& [router_norm, norm, after_norm, after_shared_norm, scales] = *apart;
      experts.apart = {data_of(router_norm, hidden, kMisfitNorm), data_of(norm, hidden, kMisfitNorm),
                       data_of(after_norm, hidden, kMisfitNorm), data_of(after_shared_norm, hidden, kMisfitNorm),
                       data_of(scales, count, "scales do not fit the experts")};
    }
    return experts;
  }
};

using PyMixer = std::variant<PyAttention, PyDeltaRule>;
using PyEmbedding = std::tuple<PyMatrix, PyMatrix, Vector>;

struct PyLayer {
  Vector mixer_norm;
  PyMatrix in;
  PyMixer mixer;
  PyMatrix out;
  Vector mlp_norm;
  std::optional<Pair> mlp;
  std::optional<PyExperts> experts;
  std::optional<Pair> adapter;
  MaybeVector after_mixer_norm, after_mlp_norm;
  std::optional<PyEmbedding> embedding;
  float scale, canvas_scale;

  Layer view(int hidden) const {
    Layer layer{
        .mixer_norm = data_of(mixer_norm, hidden, kMisfitNorm),
        .in = in.view,
        .mixer = std::visit([](const auto& own) -> decltype(Layer::mixer) { return own.view(); }, mixer),
        .out = out.view,
        .mlp_norm = data_of(mlp_norm, hidden, kMisfitNorm),
        .mlp = view_of<Mlp>(mlp),
        .experts = experts ? std::optional(experts->view(hidden)) : std::nullopt,
        .adapter = view_of<Adapter>(adapter),
        .after_mixer_norm = data_of(after_mixer_norm, hidden, kMisfitNorm),
        .after_mlp_norm = data_of(after_mlp_norm, hidden, kMisfitNorm),
        .scale = scale,
        .canvas_scale = canvas_scale,
    };
    if (embedding) {
      const auto& [gate, projection, norm] = *embedding;
      layer.embedding = {gate.view, projection.view, data_of(norm, hidden, kMisfitNorm)};
    }
    return layer;
  }
};

// Rows, their sequences' pages, and those for the layers that have a window.
using PyBatch = std::tuple<RowArray, Indices, Indices>;

class PyTransformer {
 public:
  PyTransformer(std::shared_ptr<PyMachine> machine, Shape shape, std::vector<PyLayer> layers)
      : machine_(machine), layers_(std::move(layers)), core_(build(std::move(shape))) {}

  void forward(PyBatch arrays, Array<float, 2> x, Indices hidden_layers, Array<float, 3> hidden_states,
               std::optional<Array<const float, 3>> layer_embeddings, std::optional<Array<const int32_t, 2>> states,
               std::optional<Array<float, 2>> record) {
    Batch batch = batch_of(arrays);
    const Shape& shape = core_.shape();
    const size_t rows = batch.rows.size();
    require(has_shape(x, rows, shape.hidden), "x does not fit the rows");
    require(has_shape(hidden_states, rows, hidden_layers.size(), shape.hidden), "hidden states do not fit the rows");
    Streams streams{x.data(), span_of(hidden_layers), hidden_states.data()};
    if (shape.layer_embedding) {
      require(layer_embeddings && has_shape(*layer_embeddings, rows, layers_.size(), shape.layer_embedding),
              "the layers' embeddings do not fit the rows");
      streams.layer_embeddings = layer_embeddings->data();
    }
    if (core_.record_width()) {
      const auto nodes = std::ranges::count_if(batch.rows, [](const Row& row) { return row.tree_mask != 0; });
      require(record && has_shape(*record, nodes, core_.record_width()), "the record does not fit the rows");
      require(states && states->shape(1) == 2, "states must come in pairs");
      batch.states = {reinterpret_cast<const StateMove*>(states->data()), states->shape(0)};
      streams.record = record->data();
    }
    Working working(*machine_);
    core_.forward(batch, streams);
  }

  void attend(PyBatch arrays, int layer, Array<float, 2> projected, Array<float, 2> out) {
    const Batch batch = batch_of(arrays);
    const SelfAttention& own = core_.attention(layer);
    require(has_shape(projected, batch.rows.size(), own.width()) && has_shape(out, batch.rows.size(), own.mixed()),
            "the arrays do not fit the rows");
    Working working(*machine_);
    core_.attend(batch, layer, projected.data(), out.data());
  }

  void inject(PyBatch arrays, Array<float, 2> kv) {
    const Batch batch = batch_of(arrays);
    require(has_shape(kv, batch.rows.size(), core_.kv_width()), "kv does not fit the rows");
    Working working(*machine_);
    core_.inject(batch, kv.data());
  }

  void move(Indices pages, Indices window_pages, Indices sources, int first) {
    Working working(*machine_);
    core_.move({{}, span_of(pages), span_of(window_pages)}, span_of(sources), first);
  }

  void replay(Array<const float, 2> record, int32_t from, int32_t to) {
    require(is_size(record.shape(0)) && record.shape(1) == record_width(), "the record does not fit the layers");
    Working working(*machine_);
    core_.replay(record.data(), static_cast<int>(record.shape(0)), {from, to});
  }

  size_t record_width() const { return core_.record_width(); }

 private:
  static Batch batch_of(const PyBatch& arrays) {
    const auto& [rows, pages, window_pages] = arrays;
    require(is_size(rows.shape(0)) && rows.shape(1) * sizeof(int64_t) == sizeof(Row), "rows have the wrong shape");
    return {{reinterpret_cast<const Row*>(rows.data()), rows.shape(0)}, span_of(pages), span_of(window_pages)};
  }

  Transformer build(Shape shape) const {
    require(is_size(shape.hidden) && is_size(layers_.size()) && is_size(int64_t{shape.layer_embedding} + 1),
            "a dimension is out of range");
    std::vector<Layer> views;
    for (const PyLayer& layer : layers_) views.push_back(layer.view(shape.hidden));
    return {*machine_, std::move(shape), std::move(views)};
  }

  std::shared_ptr<PyMachine> machine_;
  std::vector<PyLayer> layers_;
  Transformer core_;
};

}  // namespace

void bind_transformer(nb::module_& module) {
  module.attr("ADAPTED") = kAdapted;
  module.attr("NO_LOGITS") = kNoLogits;
  module.attr("DENOISING") = kDenoising;
  const auto optional = [](const char* name) { return nb::arg(name).none() = nb::none(); };

  nb::enum_<Kv>(module, "Kv").value("OWN", Kv::kOwn).value("TIED", Kv::kTied).value("BORROWED", Kv::kBorrowed);
  nb::class_<Rope>(module, "Rope").def(nb::init<std::vector<float>, float>(), "frequencies"_a, "scale"_a);
  nb::class_<QueryGrowth>(module, "QueryGrowth").def(nb::init<float, int>(), "beta"_a, "span"_a);

  nb::class_<Shape>(module, "Shape")
      .def(nb::init<int, float, std::vector<Rope>, QueryGrowth, bool, int>(), "hidden"_a, "eps"_a, "ropes"_a,
           "query_growth"_a, "gelu"_a = false, "layer_embedding"_a = 0);

  nb::class_<PyAttention>(module, "Attention")
      .def(nb::init<int, int, int, Strided, std::optional<float>, int, MaybeVector, MaybeVector, bool, int, Kv, bool>(),
           "heads"_a, "kv_heads"_a, "head_dim"_a, output("cache"), optional("scale"), "rope"_a = -1,
           optional("query_norm"), optional("key_norm"), "value_norm"_a = false, "window"_a = 0, "kv"_a = Kv::kOwn,
           "gated"_a = false);

  nb::class_<PyDeltaRule>(module, "DeltaRule")
      .def(nb::init<int, int, int, int, PyMatrix, Array<const float, 2>, Vector, Vector, Vector, Strided>(),
           "key_heads"_a, "value_heads"_a, "key_dim"_a, "value_dim"_a, "rates"_a, "convolution"_a, "decay_shifts"_a,
           "decay_rates"_a, "norm"_a, output("states"));

  nb::class_<PyExperts>(module, "Experts")
      .def(nb::init<PyMatrix, MaybeVector, std::vector<Pair>, int, int, int, float, bool, std::optional<PyMatrix>,
                    std::optional<PyApart>>(),
           "router"_a, "preferences"_a.none(), "mlps"_a, "chosen"_a, "groups"_a, "chosen_groups"_a, "scale"_a,
           "normalised"_a = true, optional("mlp_gate"), optional("apart"));

  nb::class_<PyLayer>(module, "Layer")
      .def(nb::init<Vector, PyMatrix, PyMixer, PyMatrix, Vector, std::optional<Pair>, std::optional<PyExperts>,
                    std::optional<Pair>, MaybeVector, MaybeVector, std::optional<PyEmbedding>, float, float>(),
           "mixer_norm"_a, "inward"_a, "mixer"_a, "out"_a, "mlp_norm"_a, optional("mlp"), optional("experts"),
           optional("adapter"), optional("after_mixer_norm"), optional("after_mlp_norm"), optional("embedding"),
           "scale"_a = 1.0f, "canvas_scale"_a = 1.0f);

  nb::class_<PyTransformer>(module, "Transformer")
      .def(nb::init<std::shared_ptr<PyMachine>, Shape, std::vector<PyLayer>>(), "machine"_a, "shape"_a, "layers"_a)
      .def_prop_ro("record_width", &PyTransformer::record_width)
      .def("forward", &PyTransformer::forward, "batch"_a, output("x"), "hidden_layers"_a, output("hidden_states"),
           optional("layer_embeddings"), optional("states"), output("record").none() = nb::none())
      .def("attend", &PyTransformer::attend, "batch"_a, "layer"_a, output("projected"), output("out"))
      .def("inject", &PyTransformer::inject, "batch"_a, output("kv"))
      .def("move", &PyTransformer::move, "pages"_a, "window_pages"_a, "sources"_a, "first"_a)
      .def("replay", &PyTransformer::replay, "record"_a, "source"_a, "target"_a);
}

}  // namespace unmask

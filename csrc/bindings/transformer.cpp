// Layers and their stack. Each Python-side struct keeps alive the arrays that the core's one views.
#include "../transformer.h"

#include "boundary.h"

namespace unmask {
namespace {

using RowArray = Array<const int64_t, 2>;
using Pair = std::tuple<PyMatrix, PyMatrix>;  // an MLP's or an adapter's way in and way out

template <class Viewed>
Viewed view_of(const Pair& pair) {
  return {std::get<0>(pair).view, std::get<1>(pair).view};
}

struct PyExperts {
  PyMatrix router;
  Vector preferences;
  std::vector<Pair> mlps;
  int chosen, groups, chosen_groups;
  float scale;

  Experts view() const {
    std::vector<Mlp> views;
    for (const Pair& mlp : mlps) views.push_back(view_of<Mlp>(mlp));
    const float* bias = data_of(preferences, static_cast<int>(mlps.size()), "preferences do not fit the experts");
    return {router.view, bias, std::move(views), chosen, groups, chosen_groups, scale};
  }
};

struct PyLayer {
  Vector attention_norm;
  PyMatrix qkv;
  std::optional<Vector> query_norm, key_norm;
  PyMatrix out;
  Vector mlp_norm;
  Pair mlp;
  std::optional<Pair> adapter;
  std::optional<PyExperts> experts;
  bool rotary;

  Layer view(const Shape& shape) const {
    const char* complaint = "a norm does not fit the shape";
    return {
        .attention_norm = data_of(attention_norm, shape.hidden, complaint),
        .qkv = qkv.view,
        .query_norm = data_of(query_norm, shape.head_dim, complaint),
        .key_norm = data_of(key_norm, shape.head_dim, complaint),
        .out = out.view,
        .mlp_norm = data_of(mlp_norm, shape.hidden, complaint),
        .mlp = view_of<Mlp>(mlp),
        .adapter = adapter ? std::optional(view_of<Adapter>(*adapter)) : std::nullopt,
        .experts = experts ? std::optional(experts->view()) : std::nullopt,
        .rotary = rotary,
    };
  }
};

class PyTransformer {
 public:
  PyTransformer(std::shared_ptr<PyMachine> machine, Shape shape, std::vector<PyLayer> layers,
                nb::ndarray<nb::c_contig, nb::device::cpu> cache)
      : machine_(machine), layers_(std::move(layers)), cache_(cache), core_(build(std::move(shape))) {}

  void forward(RowArray rows, Indices pages, Array<float, 2> x, Indices hidden_layers, Array<float, 3> states) {
    const Batch batch = batch_of(rows, pages);
    require(has_shape(x, batch.rows.size(), core_.shape().hidden), "x does not fit the rows");
    require(has_shape(states, batch.rows.size(), hidden_layers.size(), core_.shape().hidden),
            "the states do not fit the rows");
    Working working(*machine_);
    core_.forward(batch, x.data(), span_of(hidden_layers), states.data());
  }

  void inject(RowArray rows, Indices pages, Array<float, 2> kv) {
    const Batch batch = batch_of(rows, pages);
    const Shape& shape = core_.shape();
    require(has_shape(kv, batch.rows.size(), layers_.size() * 2 * shape.kv_heads * shape.head_dim),
            "kv does not fit the rows");
    Working working(*machine_);
    core_.inject(batch, kv.data());
  }

  void move(Indices pages, Indices sources, int first) {
    Working working(*machine_);
    core_.move(span_of(pages), span_of(sources), first);
  }

 private:
  static Batch batch_of(const RowArray& rows, const Indices& pages) {
    require(is_size(rows.shape(0)) && rows.shape(1) * sizeof(int64_t) == sizeof(Row), "rows have the wrong shape");
    return {{reinterpret_cast<const Row*>(rows.data()), rows.shape(0)}, span_of(pages)};
  }

  Transformer build(Shape shape) const {
    require(is_size(shape.hidden) && shape.query_span > 0 && is_size(shape.heads) && is_size(shape.kv_heads) &&
                is_size(int64_t{shape.heads} * shape.head_dim) && is_size(layers_.size()),
            "a dimension is out of range");
    require(shape.heads % shape.kv_heads == 0, "heads must be a multiple of kv_heads");
    require(2 * std::ssize(shape.frequencies) <= shape.head_dim, "there are too many rotary frequencies");
    const bool half = cache_.dtype() == nb::dtype<Half>();
    require((half || cache_.dtype() == nb::dtype<float>()) && cache_.ndim() == 4 &&
                has_shape(cache_, cache_.shape(0), layers_.size(), shape.kv_heads, head_elements(shape.head_dim)),
            "the cache does not fit the shape");

    std::vector<Layer> views;
    for (const PyLayer& layer : layers_) views.push_back(layer.view(shape));
    return {
        *machine_, std::move(shape), std::move(views), {cache_.data(), static_cast<int64_t>(cache_.shape(0)), half}};
  }

  std::shared_ptr<PyMachine> machine_;
  std::vector<PyLayer> layers_;
  nb::ndarray<nb::c_contig, nb::device::cpu> cache_;
  Transformer core_;
};

}  // namespace

void bind_transformer(nb::module_& module) {
  module.attr("ADAPTED") = kAdapted;
  module.attr("NO_LOGITS") = kNoLogits;

  nb::class_<Shape>(module, "Shape")
      .def(nb::init<int, int, int, int, float, std::vector<float>, float, float, int>(), "hidden"_a, "heads"_a,
           "kv_heads"_a, "head_dim"_a, "eps"_a, "frequencies"_a, "rotary_scale"_a, "query_growth"_a = 0.0f,
           "query_span"_a = 1);

  nb::class_<PyExperts>(module, "Experts")
      .def(nb::init<PyMatrix, Vector, std::vector<Pair>, int, int, int, float>(), "router"_a, "preferences"_a, "mlps"_a,
           "chosen"_a, "groups"_a, "chosen_groups"_a, "scale"_a);

  nb::class_<PyLayer>(module, "Layer")
      .def(nb::init<Vector, PyMatrix, std::optional<Vector>, std::optional<Vector>, PyMatrix, Vector, Pair,
                    std::optional<Pair>, std::optional<PyExperts>, bool>(),
           "attention_norm"_a, "qkv"_a, "query_norm"_a.none(), "key_norm"_a.none(), "out"_a, "mlp_norm"_a, "mlp"_a,
           "adapter"_a.none(), "experts"_a.none(), "rotary"_a = true);

  nb::class_<PyTransformer>(module, "Transformer")
      .def(nb::init<std::shared_ptr<PyMachine>, Shape, std::vector<PyLayer>,
                    nb::ndarray<nb::c_contig, nb::device::cpu>>(),
           "machine"_a, "shape"_a, "layers"_a, output("cache"))
      .def("forward", &PyTransformer::forward, "rows"_a, "pages"_a, output("x"), "hidden_layers"_a, output("states"))
      .def("inject", &PyTransformer::inject, "rows"_a, "pages"_a, output("kv"))
      .def("move", &PyTransformer::move, "pages"_a, "sources"_a, "first"_a);
}

}  // namespace unmask

// The Python boundary. Every shape and index is checked before any work starts, and work runs without the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cmath>

#include "sampler.h"
#include "transformer.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace unmask {
namespace {

template <class T, size_t Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Vector = Array<const float, 1>;
using Indices = Array<const int32_t, 1>;
using RowArray = Array<const int64_t, 2>;

constexpr int64_t kMostSize = 1 << 24;  // of any one dimension, so that sizes and small multiples fit an int

bool is_size(int64_t size) { return size > 0 && size <= kMostSize; }

template <class A, class... Sizes>
bool has_shape(const A& array, Sizes... sizes) {
  size_t axis = 0;
  return array.ndim() == sizeof...(sizes) && ((array.shape(axis++) == static_cast<size_t>(sizes)) && ...);
}

template <class T>
std::span<T> span_of(const Array<T, 1>& array) {
  return {array.data(), array.size()};
}

const float* data_of(const std::optional<Vector>& vector, int size, const char* complaint) {
  require(!vector || has_shape(*vector, size), complaint);
  return vector ? vector->data() : nullptr;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* const* kernels = supported_kernels(); *kernels; ++kernels) {
    if (name == (*kernels)->name) return **kernels;
  }
  throw std::invalid_argument("this CPU cannot run the kernels named " + name);
}

struct PyMachine : Machine {
  PyMachine(const Kernels& chosen, int threads)
      : Machine(chosen, threads), multiplier(*this), samplers(threads, Sampler(chosen)) {}

  Multiplier multiplier;
  std::vector<Sampler> samplers;
  std::vector<int> chains;
};

// Releases the GIL, then waits for the machine.
struct Working {
  explicit Working(Machine& machine) : lock(machine.in_use) {}

  nb::gil_scoped_release release;
  std::lock_guard<std::mutex> lock;
};

// A Matrix together with the arrays that it views.
struct PyMatrix {
  PyMatrix(nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu> packed, std::optional<Vector> tile_scales,
           std::optional<Vector> tile_bias, int inputs)
      : tiles(packed), scales(tile_scales), bias(tile_bias) {
    require(tiles.ndim() == 3 && is_size(tiles.shape(0) * kTile) && is_size(inputs), "tiles have an impossible size");
    const int count = static_cast<int>(tiles.shape(0));
    require(scales ? tiles.dtype() == nb::dtype<uint8_t>() &&
                         has_shape(tiles, count, pieces(inputs, kGroup), kTile * kGroup)
                   : tiles.dtype() == nb::dtype<float>() && has_shape(tiles, count, inputs, kTile),
            "tiles do not fit the inputs");
    view = {tiles.data(), data_of(scales, count * kTile, "scales do not fit the tiles"),
            data_of(bias, count * kTile, "bias does not fit the tiles"), count, inputs};
  }

  nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu> tiles;
  std::optional<Vector> scales, bias;
  Matrix view;
};

void pack(PyMachine& machine, Array<const float, 2> weights, Array<uint8_t, 3> tiles, Array<float, 1> scales) {
  require(is_size(weights.shape(0)) && is_size(weights.shape(1)), "weights have an impossible size");
  const int outputs = static_cast<int>(weights.shape(0)), inputs = static_cast<int>(weights.shape(1));
  require(outputs % kTile == 0, "weights must fill whole tiles");
  require(has_shape(tiles, outputs / kTile, pieces(inputs, kGroup), kTile * kGroup), "tiles do not fit the weights");
  require(has_shape(scales, outputs), "scales do not fit the weights");
  Working working(machine);
  pack_int8(machine, weights.data(), outputs / kTile, inputs, tiles.data(), scales.data());
}

void multiply(PyMachine& machine, const PyMatrix& matrix, Array<const float, 2> x, Array<float, 2> out, Emit emit,
              std::optional<Vector> norm, float eps) {
  const size_t columns = out.shape(1) * (emit == Emit::kSwiGlu ? 2 : 1);
  require(is_size(x.shape(0)) && has_shape(x, x.shape(0), matrix.view.inputs), "x does not fit the matrix");
  require(out.shape(0) == x.shape(0) && (columns + kTile - 1) / kTile == static_cast<size_t>(matrix.view.tile_count),
          "out does not fit the product");
  const Norm row_norm{data_of(norm, matrix.view.inputs, "norm does not fit x"), eps};
  Working working(machine);
  machine.multiplier.multiply(matrix.view, x.data(), static_cast<int>(x.shape(0)), row_norm, emit, out.data(),
                              static_cast<int>(out.shape(1)));
}

// Reads logits[i] as read number first + i. Per read, `settings` holds the fields of a Draw but its key, and
// `follows` holds (an earlier read or -1, a token): the read is skipped, with a pick of -2, unless that read picked
// that token. `stats` receives (log_total, entropy).
void read_logits(PyMachine& machine, Array<float, 2> logits, int first, Array<const float, 2> settings,
                 Array<const uint64_t, 1> keys, Array<const int32_t, 2> follows, Array<int32_t, 1> picks,
                 Array<float, 2> stats) {
  const size_t reads = picks.size(), vocabulary = logits.shape(1);
  require(is_size(reads) && is_size(vocabulary), "reads or logits have an impossible size");
  require(first >= 0 && first + logits.shape(0) <= reads, "there are more logits than reads");
  require(has_shape(settings, reads, 5) && has_shape(keys, reads) && has_shape(follows, reads, 2) &&
              has_shape(stats, reads, 2),
          "the reads' arrays disagree in shape");
  const int end = first + static_cast<int>(logits.shape(0));
  Working working(machine);

  // A chain is a read and those that depend on it. Chains run in parallel.
  machine.chains.clear();
  for (int i = first; i < end; ++i) {
    require(std::isfinite(settings(i, 0)) && settings(i, 0) >= 0, "temperature is out of range");
    require(settings(i, 1) >= 0 && settings(i, 1) <= kMostSize, "top_k is out of range");
    require(settings(i, 2) >= 0 && settings(i, 2) <= 1, "top_p is out of range");
    require(settings(i, 3) >= 0 && settings(i, 3) <= 1, "min_p is out of range");
    const int after = follows(i, 0);
    if (i == first || after < 0) machine.chains.push_back(i);
    require(after < i && (after < first || after >= machine.chains.back()), "a read follows one outside its chain");
  }
  machine.chains.push_back(end);

  machine.pool.run(static_cast<int>(machine.chains.size()) - 1, [&](int chain, int thread) {
    for (int i = machine.chains[chain]; i < machine.chains[chain + 1]; ++i) {
      Pick pick{-2, 0, 0};
      if (follows(i, 0) < 0 || picks(follows(i, 0)) == follows(i, 1)) {
        const Draw draw{settings(i, 0),      static_cast<int>(settings(i, 1)),
                        settings(i, 2),      settings(i, 3),
                        settings(i, 4) != 0, keys(i)};
        pick = machine.samplers[thread].pick({&logits(i - first, 0), vocabulary}, draw);
      }
      picks(i) = pick.token;
      stats(i, 0) = pick.log_total;
      stats(i, 1) = pick.entropy;
    }
  });
}

void rank(PyMachine& machine, Array<const float, 2> logits, Array<int32_t, 2> tokens, Array<float, 2> logprobs) {
  const size_t rows = logits.shape(0), vocabulary = logits.shape(1), count = tokens.shape(1);
  require(is_size(rows) && is_size(vocabulary) && count > 0 && count <= vocabulary, "too many or too few to rank");
  require(has_shape(tokens, rows, count) && has_shape(logprobs, rows, count), "the ranking's arrays disagree in shape");
  Working working(machine);
  machine.pool.run(static_cast<int>(rows), [&](int row, int thread) {
    machine.samplers[thread].rank({&logits(row, 0), vocabulary}, {&tokens(row, 0), count}, &logprobs(row, 0));
  });
}

// attention_norm, qkv, query_norm, key_norm, out, mlp_norm, gate_up, down
using PyLayer =
    std::tuple<Vector, PyMatrix, std::optional<Vector>, std::optional<Vector>, PyMatrix, Vector, PyMatrix, PyMatrix>;

class PyTransformer {
 public:
  PyTransformer(std::shared_ptr<PyMachine> machine, Shape shape, std::vector<PyLayer> layers,
                nb::ndarray<nb::c_contig, nb::device::cpu> cache)
      : machine_(machine), layers_(std::move(layers)), cache_(cache), core_(build(std::move(shape))) {}

  void forward(RowArray rows, Indices pages, Array<float, 2> x, Indices tap_layers, Array<float, 3> taps) {
    const Batch batch = batch_of(rows, pages);
    require(has_shape(x, batch.rows.size(), core_.shape().hidden), "x does not fit the rows");
    require(has_shape(taps, batch.rows.size(), tap_layers.size(), core_.shape().hidden), "taps do not fit the rows");
    Working working(*machine_);
    core_.forward(batch, x.data(), span_of(tap_layers), taps.data());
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
    require(is_size(shape.hidden) && is_size(shape.mlp) && is_size(shape.heads) && is_size(shape.kv_heads) &&
                is_size(int64_t{shape.heads} * shape.head_dim) && is_size(layers_.size()),
            "a dimension is out of range");
    require(shape.heads % shape.kv_heads == 0, "heads must be a multiple of kv_heads");
    require(2 * std::ssize(shape.frequencies) <= shape.head_dim, "there are too many rotary frequencies");
    const bool half = cache_.dtype() == nb::dtype<Half>();
    require((half || cache_.dtype() == nb::dtype<float>()) && cache_.ndim() == 4 &&
                has_shape(cache_, cache_.shape(0), layers_.size(), shape.kv_heads, head_elements(shape.head_dim)),
            "the cache does not fit the shape");

    std::vector<Layer> views;
    for (const auto& [attention_norm, qkv, query_norm, key_norm, out, mlp_norm, gate_up, down] : layers_) {
      const char* complaint = "a norm does not fit the shape";
      views.push_back({data_of(attention_norm, shape.hidden, complaint), qkv.view,
                       data_of(query_norm, shape.head_dim, complaint), data_of(key_norm, shape.head_dim, complaint),
                       out.view, data_of(mlp_norm, shape.hidden, complaint), gate_up.view, down.view});
    }
    return {
        *machine_, std::move(shape), std::move(views), {cache_.data(), static_cast<int64_t>(cache_.shape(0)), half}};
  }

  std::shared_ptr<PyMachine> machine_;
  std::vector<PyLayer> layers_;
  nb::ndarray<nb::c_contig, nb::device::cpu> cache_;
  Transformer core_;
};

// An array that is written to must never be a converted copy.
constexpr auto output(const char* name) { return nb::arg(name).noconvert(); }

}  // namespace
}  // namespace unmask

NB_MODULE(_core, module) {
  using namespace unmask;
  nb::set_leak_warnings(false);  // a model may rightly live until the interpreter ends

  module.attr("TILE") = kTile;
  module.attr("PANEL") = kPanel;
  module.attr("GROUP") = kGroup;
  module.attr("PAGE") = kPage;
  module.def("head_elements", [](int head_dim) {
    require(is_size(head_dim), "head_dim is out of range");
    return head_elements(head_dim);
  });
  module.def("gumbel", gumbel, "key"_a, "token"_a);
  module.def(
      "restrict_to",
      [](Array<float, 1> logits, Array<const bool, 1> allowed) {
        require(has_shape(allowed, logits.size()), "the mask does not fit the logits");
        restrict_to(span_of(logits), reinterpret_cast<const uint8_t*>(allowed.data()));
      },
      output("logits"), "allowed"_a);
  module.def("kernels", [] {
    std::vector<std::string> names;
    for (const Kernels* const* kernels = supported_kernels(); *kernels; ++kernels) names.push_back((*kernels)->name);
    return names;
  });

  nb::enum_<Emit>(module, "Emit").value("STORE", Emit::kStore).value("ADD", Emit::kAdd).value("SWIGLU", Emit::kSwiGlu);

  nb::class_<PyMatrix>(module, "Matrix")
      .def(nb::init<decltype(PyMatrix::tiles), std::optional<Vector>, std::optional<Vector>, int>(), "tiles"_a,
           "scales"_a.none(), "bias"_a.none(), "inputs"_a);

  nb::class_<PyMachine>(module, "Machine")
      .def(
          "__init__",
          [](PyMachine* self, const std::string& kernels, int threads) {
            require(threads >= 1 && threads <= 1024, "threads must be between 1 and 1024");
            new (self) PyMachine(kernels_named(kernels), threads);
          },
          "kernels"_a, "threads"_a)
      .def("pack", pack, "weights"_a, output("tiles"), output("scales"))
      .def("multiply", multiply, "matrix"_a, "x"_a, output("out"), "emit"_a = Emit::kStore, "norm"_a = nb::none(),
           "eps"_a = 0.0f)
      .def("read", read_logits, output("logits"), "first"_a, "settings"_a, "keys"_a, "follows"_a, output("picks"),
           output("stats"))
      .def("rank", rank, "logits"_a, output("tokens"), output("logprobs"));

  nb::class_<Shape>(module, "Shape")
      .def(nb::init<int, int, int, int, int, float, std::vector<float>, float>(), "hidden"_a, "heads"_a, "kv_heads"_a,
           "head_dim"_a, "mlp"_a, "eps"_a, "frequencies"_a, "rotary_scale"_a);

  nb::class_<PyTransformer>(module, "Transformer")
      .def(nb::init<std::shared_ptr<PyMachine>, Shape, std::vector<PyLayer>,
                    nb::ndarray<nb::c_contig, nb::device::cpu>>(),
           "machine"_a, "shape"_a, "layers"_a, output("cache"))
      .def("forward", &PyTransformer::forward, "rows"_a, "pages"_a, output("x"), "tap_layers"_a, output("taps"))
      .def("inject", &PyTransformer::inject, "rows"_a, "pages"_a, output("kv"))
      .def("move", &PyTransformer::move, "pages"_a, "sources"_a, "first"_a);
}

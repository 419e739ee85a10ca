// The module, and what a Machine does by itself: packing, products and reading logits.
#include <cmath>

#include "boundary.h"

namespace unmask {
namespace {

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* const* kernels = supported_kernels(); *kernels; ++kernels) {
    if (name == (*kernels)->name) return **kernels;
  }
  throw std::invalid_argument("this CPU cannot run the kernels named " + name);
}

std::vector<Schedule>& schedules_of(PyMachine& machine, const std::string& weights) {
  require(weights == "int8" || weights == "int4", "only quantised weights have schedules");
  return weights == "int4" ? machine.int4_schedules : machine.int8_schedules;
}

void pack_tiles(PyMachine& machine, Array<const float, 2> weights, Array<uint8_t, 3> tiles, Array<float, 1> scales) {
  require(is_size(weights.shape(0)) && is_size(weights.shape(1)), "weights have an impossible size");
  const int outputs = static_cast<int>(weights.shape(0)), inputs = static_cast<int>(weights.shape(1));
  require(outputs % kTile == 0, "weights must fill whole tiles");
  const Format format = quantised_format(tiles, outputs / kTile, inputs);
  require(has_shape(scales, outputs), "scales do not fit the weights");
  Working working(machine);
  pack(machine, weights.data(), outputs / kTile, inputs, format, tiles.data(), scales.data());
}

void multiply(PyMachine& machine, const PyMatrix& matrix, Array<const float, 2> x, Array<float, 2> out, Emit emit,
              std::optional<Vector> norm, float eps) {
  const size_t columns = out.shape(1) * (emit == Emit::kSwiGlu || emit == Emit::kGeGlu ? 2 : 1);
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
    require(settings(i, 1) >= 0 && settings(i, 1) <= kMaxSize, "top_k is out of range");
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

}  // namespace
}  // namespace unmask

NB_MODULE(_core, module) {
  using namespace unmask;
  nb::set_leak_warnings(false);  // a model may rightly live until the interpreter ends

  module.attr("TILE") = kTile;
  module.attr("PANEL") = kPanel;
  module.attr("GROUP") = kGroup;
  module.attr("PAGE") = kPage;
  module.attr("GROUP_BYTES") = nb::dict();
  module.attr("GROUP_BYTES")["int8"] = group_bytes(Format::kInt8);
  module.attr("GROUP_BYTES")["int4"] = group_bytes(Format::kInt4);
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

  nb::enum_<Emit>(module, "Emit")
      .value("STORE", Emit::kStore)
      .value("ADD", Emit::kAdd)
      .value("SWIGLU", Emit::kSwiGlu)
      .value("GEGLU", Emit::kGeGlu);

  nb::enum_<Schedule>(module, "Schedule")
      .value("UNAIDED", Schedule::kUnaided)
      .value("AHEAD", Schedule::kAhead)
      .value("NEXT_TILE", Schedule::kNextTile)
      .value("EXPANDED", Schedule::kExpanded);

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
      .def(
          "schedule_by_rows",
          [](PyMachine& self, const std::string& weights, std::vector<Schedule> schedules) {
            Working working(self);
            schedules_of(self, weights) = std::move(schedules);
          },
          "weights"_a, "schedules"_a)
      .def("schedules", schedules_of, "weights"_a)
      .def("pack", pack_tiles, "weights"_a, output("tiles"), output("scales"))
      .def("multiply", multiply, "matrix"_a, "x"_a, output("out"), "emit"_a = Emit::kStore, "norm"_a = nb::none(),
           "eps"_a = 0.0f)
      .def("read", read_logits, output("logits"), "first"_a, "settings"_a, "keys"_a, "follows"_a, output("picks"),
           output("stats"))
      .def("rank", rank, "logits"_a, output("tokens"), output("logprobs"));

  bind_refiner(module);
  bind_transformer(module);
}

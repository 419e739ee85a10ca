// The denoiser's head. It takes lists and returns dicts: for a few rows, building arrays would cost more than the work.
#include "../refiner.h"

#include "boundary.h"

namespace unmask {
namespace {

using Step = std::tuple<Vector, PyMatrix, PyMatrix>;  // a norm, and an MLP's way in and way out
using Guesses = std::vector<std::vector<std::tuple<int32_t, int, float>>>;

// Keeps alive the arrays that the core's weights view.
struct PyRefinerWeights {
  Array<const float, 3> by_length;
  Array<const float, 2> by_probability;
  PyMatrix path;
  std::vector<Step> steps;
  Vector norm;
  float eps;
  PyMatrix gate, head;
  Indices shortlist;

  RefinerWeights view() const {
    require(is_size(by_length.size()) && is_size(shortlist.size()), "a dimension is out of range");
    const int guesses = by_length.shape(0), lengths = by_length.shape(1), width = by_length.shape(2);
    require(has_shape(by_probability, guesses, width), "the guesses' tables disagree in shape");
    const auto checked = [&](const Vector& own) { return data_of(own, width, "a norm does not fit the width"); };
    std::vector<RefinerWeights::Step> views;
    for (const auto& [own, gate_up, down] : steps) views.push_back({checked(own), {gate_up.view, down.view}});
    return {
        .width = width,
        .guesses = guesses,
        .lengths = lengths,
        .by_length = by_length.data(),
        .by_probability = by_probability.data(),
        .path = path.view,
        .steps = std::move(views),
        .norm = {checked(norm), eps},
        .gate = gate.view,
        .head = head.view,
        .shortlist = span_of(shortlist),
    };
  }
};

class PyRefiner {
 public:
  template <class... Weights>
  explicit PyRefiner(std::shared_ptr<PyMachine> machine, Weights... weights)
      : machine_(machine), weights_{weights...}, core_(*machine_, weights_.view()) {}

  // `embedded` holds each candidate's token followed by its guesses.
  nb::list refine(Vector slot, std::optional<Array<const float, 2>> before, Array<const float, 2> embedded,
                  const Guesses& guesses, int named, Array<float, 2> memories) {
    const size_t rows = guesses.size(), width = core_.weights().width;
    require(is_size(rows) && has_shape(slot, width) && has_shape(memories, rows, width) &&
                (!before || has_shape(*before, rows, width)),
            "the candidates' arrays disagree in shape");
    size_t tokens = rows;
    for (const auto& own : guesses) tokens += own.size();
    require(has_shape(embedded, tokens, width), "the embeddings do not fit the guesses");

    std::vector<Candidate> candidates;
    for (size_t row = 0, at = 0; row < rows; at += 1 + guesses[row++].size()) {
      candidates.push_back({before ? &(*before)(row, 0) : nullptr, &embedded(at, 0), {}});
      for (const auto& [token, length, probability] : guesses[row])
        candidates[row].guesses.push_back({token, length, probability});
    }
    const auto lists = [&] {
      Working working(*machine_);
      return core_.refine(slot.data(), candidates, named, memories.data());
    }();

    nb::list found;
    for (const std::vector<Prediction>& list : lists) {
      nb::dict probabilities;
      for (const auto [token, probability] : list) probabilities[nb::int_(token)] = probability;
      found.append(probabilities);
    }
    return found;
  }

 private:
  std::shared_ptr<PyMachine> machine_;
  PyRefinerWeights weights_;
  Refiner core_;
};

}  // namespace

void bind_refiner(nb::module_& module) {
  nb::class_<PyRefiner>(module, "Refiner")
      .def(nb::init<std::shared_ptr<PyMachine>, Array<const float, 3>, Array<const float, 2>, PyMatrix,
                    std::vector<Step>, Vector, float, PyMatrix, PyMatrix, Indices>(),
           "machine"_a, "by_length"_a, "by_probability"_a, "path"_a, "steps"_a, "norm"_a, "eps"_a, "gate"_a, "head"_a,
           "shortlist"_a)
      .def("refine", &PyRefiner::refine, "slot"_a, "before"_a.none(), "embedded"_a, "guesses"_a, "named"_a,
           output("memories"));
}

}  // namespace unmask

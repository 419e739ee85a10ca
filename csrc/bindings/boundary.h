// The Python boundary. Every shape and index is checked before any work starts, and work runs without the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "matrix.h"
#include "sampler.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace unmask {

template <class T, size_t Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Vector = Array<const float, 1>;
using Indices = Array<const int32_t, 1>;

constexpr int64_t kMaxSize = 1 << 24;  // of any one dimension, so that sizes and small multiples fit an int

constexpr bool is_size(int64_t size) { return size > 0 && size <= kMaxSize; }

template <class A, class... Sizes>
bool has_shape(const A& array, Sizes... sizes) {
  size_t axis = 0;
  return array.ndim() == sizeof...(sizes) && ((array.shape(axis++) == static_cast<size_t>(sizes)) && ...);
}

template <class T>
std::span<T> span_of(const Array<T, 1>& array) {
  return {array.data(), array.size()};
}

inline const float* data_of(const std::optional<Vector>& vector, int size, const char* complaint) {
  require(!vector || has_shape(*vector, size), complaint);
  return vector ? vector->data() : nullptr;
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

// Quantised tiles are [count][groups][bytes], and the last tells their format.
template <class Tiles>
Format quantised_format(const Tiles& tiles, int count, int inputs) {
  for (const Format format : {Format::kInt8, Format::kInt4}) {
    if (has_shape(tiles, count, pieces(inputs, kGroup), group_bytes(format))) return format;
  }
  throw std::invalid_argument("tiles do not fit the matrix");
}

// A Matrix together with the arrays that it views.
struct PyMatrix {
  PyMatrix(nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu> packed, std::optional<Vector> tile_scales,
           std::optional<Vector> tile_bias, int inputs)
      : tiles(packed), scales(tile_scales), bias(tile_bias) {
    require(tiles.ndim() == 3 && is_size(tiles.shape(0) * kTile) && is_size(inputs), "tiles have an impossible size");
    const int count = static_cast<int>(tiles.shape(0));
    require(scales ? tiles.dtype() == nb::dtype<uint8_t>()
                   : tiles.dtype() == nb::dtype<float>() && has_shape(tiles, count, inputs, kTile),
            "tiles do not fit the matrix");
    const Format format = scales ? quantised_format(tiles, count, inputs) : Format::kFloat32;
    view = {format,
            tiles.data(),
            data_of(scales, count * kTile, "scales do not fit the tiles"),
            data_of(bias, count * kTile, "bias does not fit the tiles"),
            count,
            inputs};
  }

  nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu> tiles;
  std::optional<Vector> scales, bias;
  Matrix view;
};

// An array that is written to must never be a converted copy.
constexpr auto output(const char* name) { return nb::arg(name).noconvert(); }

void bind_refiner(nb::module_& module);
void bind_transformer(nb::module_& module);

}  // namespace unmask

#include "matrix.h"

#include <algorithm>

namespace unmask {

void pack_int8(Machine& machine, const float* weights, int tile_count, int inputs, uint8_t* tiles, float* scales) {
  const size_t tile_bytes = size_t{kTile} * round_up(inputs, kGroup);
  machine.pool.run(tile_count, [&](int tile, int) {
    for (int column = 0; column < kTile; ++column) {
      const size_t output = static_cast<size_t>(tile) * kTile + column;
      scales[output] =
          machine.kernels.quantise_weights(weights + output * inputs, inputs, tiles + tile * tile_bytes, column);
    }
  });
}

void Multiplier::multiply(const Matrix& matrix, const float* x, int rows, Norm norm, Emit emit, float* out, int width) {
  const Kernels& kernels = machine_.kernels;
  const size_t inputs = matrix.inputs, groups_per_row = pieces(matrix.inputs, kGroup);
  float* normed = norm.weight ? normed_.reserve(rows * inputs) : nullptr;
  Group* groups = matrix.scales ? groups_.reserve(rows * groups_per_row) : nullptr;
  const float* floats = normed ? normed : x;

  constexpr int kRowsPerTask = 2;  // one row takes less time than handing it over
  machine_.pool.run(pieces(rows, kRowsPerTask), [&](int task, int) {
    for (int row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) {
      if (normed) kernels.rms_norm(x + row * inputs, norm.weight, norm.eps, matrix.inputs, normed + row * inputs);
      if (groups) kernels.quantise_activations(floats + row * inputs, matrix.inputs, groups + row * groups_per_row);
    }
  });

  const Product product{
      .tiles = matrix.tiles,
      .scales = matrix.scales,
      .bias = matrix.bias,
      .x = groups ? static_cast<const void*>(groups) : floats,
      .rows = rows,
      .inputs = matrix.inputs,
      .emit = emit,
      .out = out,
      .width = width,
  };
  machine_.pool.run(matrix.tile_count, [&](int tile, int) { kernels.multiply(product, tile); });
}

}  // namespace unmask

#include "matrix.h"

#include <algorithm>

namespace unmask {

void pack(Machine& machine, const float* weights, int tile_count, int inputs, Format format, uint8_t* tiles,
          float* scales) {
  const size_t tile_bytes = pieces(inputs, kGroup) * group_bytes(format);
  machine.pool.run(tile_count, [&](int tile, int) {
    for (int column = 0; column < kTile; ++column) {
      const size_t output = static_cast<size_t>(tile) * kTile + column;
      scales[output] = machine.kernels.quantise_weights(weights + output * inputs, inputs, format,
                                                        tiles + tile * tile_bytes, column);
    }
  });
}

void Multiplier::multiply(const Matrix& matrix, const float* x, int rows, Norm norm, Emit emit, float* out, int width) {
  const Product product = matrix.times(machine_, prepare(matrix, x, rows, norm).data, rows, emit, out, width);
  machine_.pool.run(matrix.tile_count, [&](int tile, int) { machine_.kernels.multiply(product, tile); });
}

Operand Multiplier::prepare(const Matrix& matrix, const float* x, int rows, Norm norm) {
  const Kernels& kernels = machine_.kernels;
  const size_t inputs = matrix.inputs, groups_per_row = pieces(matrix.inputs, kGroup);
  float* normed = norm.weight ? normed_.reserve(rows * inputs) : nullptr;
  Group* groups = matrix.format == Format::kFloat32 ? nullptr : groups_.reserve(rows * groups_per_row);
  const float* floats = normed ? normed : x;

  constexpr int kRowsPerTask = 2;  // one row takes less time than handing it over
  machine_.pool.run(pieces(rows, kRowsPerTask), [&](int task, int) {
    for (int row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) {
      if (normed) kernels.rms_norm(x + row * inputs, norm.weight, norm.eps, matrix.inputs, normed + row * inputs);
      if (groups) kernels.quantise_activations(floats + row * inputs, matrix.inputs, groups + row * groups_per_row);
    }
  });
  return groups ? Operand{groups, groups_per_row * sizeof(Group)} : Operand{floats, inputs * sizeof(float)};
}

}  // namespace unmask

// Packed weight matrices and their products.
#pragma once

#include "machine.h"

namespace unmask {

// A view of packed weights; the arrays belong to the caller.
struct Matrix {
  Format format;
  const void* tiles;
  const float* scales;  // null if the tiles hold floats
  const float* bias;
  int tile_count;
  int inputs;

  bool has_shape(int outputs, int wanted_inputs) const {
    return inputs == wanted_inputs && tile_count == pieces(outputs, kTile);
  }

  Product times(const Machine& machine, const void* x, int rows, Emit emit, float* out, int width) const {
    return {format, tiles, scales, bias, x, rows, inputs, emit, out, width, machine.schedule_for(format, rows)};
  }
};

// SwiGLU: gates and values interleaved by panel, then the projection back.
struct Mlp {
  Matrix gate_up;
  Matrix down;

  int width() const { return down.inputs; }
  bool fits(int hidden) const { return gate_up.has_shape(2 * width(), hidden) && down.has_shape(hidden, width()); }
};

// An RMS norm applied to each row on its way into a product. No weight means no norm.
struct Norm {
  const float* weight = nullptr;
  float eps = 0;
};

// Quantises float[tile_count * kTile][inputs] into tiles and their scales.
void pack(Machine& machine, const float* weights, int tile_count, int inputs, Format format, uint8_t* tiles,
          float* scales);

// Rows as a product takes them: floats or groups of codes.
struct Operand {
  const void* data;
  size_t row_bytes;

  const void* row(size_t index) const { return static_cast<const std::byte*>(data) + index * row_bytes; }
};

class Multiplier {
 public:
  explicit Multiplier(Machine& machine) : machine_(machine) {}

  // out[rows][width] receives norm(x[rows][matrix.inputs]) times the matrix.
  void multiply(const Matrix& matrix, const float* x, int rows, Norm norm, Emit emit, float* out, int width);

  // norm(x) in the form that products with this matrix take. It lasts until the next call.
  Operand prepare(const Matrix& matrix, const float* x, int rows, Norm norm);

 private:
  Machine& machine_;
  Scratch<float> normed_;
  Scratch<Group> groups_;
};

}  // namespace unmask

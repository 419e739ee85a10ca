// Packed weight matrices and their products.
#pragma once

#include "machine.h"

namespace unmask {

// A view of packed weights; the arrays belong to the caller.
struct Matrix {
  const void* tiles;
  const float* scales;  // null if the tiles hold floats
  const float* bias;
  int tile_count;
  int inputs;
};

// An RMS norm applied to each row on its way into a product. No weight means no norm.
struct Norm {
  const float* weight = nullptr;
  float eps = 0;
};

// Quantises float[tile_count * kTile][inputs] into int8 tiles and their scales.
void pack_int8(Machine& machine, const float* weights, int tile_count, int inputs, uint8_t* tiles, float* scales);

class Multiplier {
 public:
  explicit Multiplier(Machine& machine) : machine_(machine) {}

  // out[rows][width] receives norm(x[rows][matrix.inputs]) times the matrix.
  void multiply(const Matrix& matrix, const float* x, int rows, Norm norm, Emit emit, float* out, int width);

 private:
  Machine& machine_;
  Scratch<float> normed_;
  Scratch<Group> groups_;
};

}  // namespace unmask

// Builds an instruction set's kernel table.
#pragma once

#include "attention.h"
#include "delta.h"
#include "products.h"
#include "quantise.h"
#include "rows.h"

namespace unmask {

template <class Isa>
constexpr Kernels kernel_table(const char* name) {
  return {
      .name = name,
      .rms_norm = RowKernels<Isa>::rms_norm,
      .quantise_activations = Quantiser<Isa>::quantise_activations,
      .quantise_weights = Quantiser<Isa>::quantise_weights,
      .multiply = ProductKernels<Isa>::multiply,
      .store = AttentionKernels<Isa>::store,
      .attend = AttentionKernels<Isa>::attend,
      .delta_step = DeltaKernels<Isa>::step,
      .gate = RowKernels<Isa>::gate,
      .largest = RowKernels<Isa>::largest,
      .softmax_sums = RowKernels<Isa>::softmax_sums,
  };
}

}  // namespace unmask

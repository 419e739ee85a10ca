// The rows of one pass, and where their sequences keep what they have read.
#pragma once

#include <span>

#include "kernels/formats.h"

namespace unmask {

// A sequence's recurrent layers go on from one numbered state, and leave their result in another, or in the same.
struct StateMove {
  int32_t from;
  int32_t to;
};

// Rows of a sequence are adjacent and share a `table`.
struct Batch {
  std::span<const Row> rows;
  std::span<const int32_t> pages;
  std::span<const int32_t> window_pages = pages;  // for the layers that have a window
  std::span<const StateMove> states = {};         // one for each sequence, if there are recurrent layers
};

}  // namespace unmask

// What every operation runs on: one kernel table and one pool.
#pragma once

#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/kernels.h"
#include "pool.h"

namespace unmask {

struct Machine {
  Machine(const Kernels& chosen, int threads) : kernels(chosen), pool(threads) {}

  Prefetch prefetch_for(size_t rows) const {
    return rows <= prefetches.size() ? prefetches[rows - 1] : Prefetch::kNextTile;
  }

  const Kernels& kernels;
  Pool pool;
  std::vector<Prefetch> prefetches{Prefetch::kNone};  // for one row, two rows, ...
  std::mutex in_use;                                  // the pool and all scratch memory serve one caller at a time
};

// Becomes a ValueError in Python.
inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// Memory that grows to the largest size asked for, so that a warm pass allocates nothing.
// It is left uninitialised, and growing discards its contents.
template <class T>
class Scratch {
 public:
  T* reserve(size_t count) {
    if (count > capacity_) {
      const size_t capacity = count + count / 4;
      lines_.reset(new Line[(capacity * sizeof(T) + sizeof(Line) - 1) / sizeof(Line)]);
      capacity_ = capacity;
    }
    return data();
  }

  T* data() const { return reinterpret_cast<T*>(lines_.get()); }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
  size_t capacity_ = 0;
};

}  // namespace unmask

// What every operation runs on: one kernel table and one pool.
#pragma once

#include <algorithm>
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

  Schedule schedule_for(Format format, size_t rows) const {
    const std::vector<Schedule>& timed = format == Format::kInt4 ? int4_schedules : int8_schedules;
    if (timed.empty()) return rows == 1 ? Schedule::kUnaided : Schedule::kNextTile;
    return timed[std::min(rows, timed.size()) - 1];
  }

  const Kernels& kernels;
  Pool pool;
  std::vector<Schedule> int8_schedules, int4_schedules;  // for one row, two rows, ... and the last for any more
  std::mutex in_use;                                     // the pool and all scratch memory serve one caller at a time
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

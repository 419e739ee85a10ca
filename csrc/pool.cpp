#include "pool.h"

#include <chrono>

namespace unmask {
namespace {

// Long enough to bridge Python's work between two passes. After it, an idle pool costs nothing.
constexpr auto kStayAwake = std::chrono::milliseconds(2);
constexpr int kClaimedFraction = 4;

// Spins briefly, then offers the core to others between looks. False if `patience` runs out first.
template <class Ready>
bool spin_until(Ready ready, std::chrono::steady_clock::duration patience) {
  for (int spin = 0; spin < 512; ++spin) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  const auto start = std::chrono::steady_clock::now();
  while (!ready()) {
    if (std::chrono::steady_clock::now() - start > patience) return false;
    std::this_thread::yield();
  }
  return true;
}

}  // namespace

Pool::Pool(int threads) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { work(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    ++jobs_;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::run(int count, const void* body, Call call) {
  body_ = body;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  const uint64_t tasks = count, shares = threads();
  for (uint64_t i = 0; i < shares; ++i) {
    shares_[i].range.store(tasks * (i + 1) / shares << 32 | tasks * i / shares, std::memory_order_release);
  }
  ++jobs_;
  if (sleepers_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  drain(0);
  spin_until([this] { return unfinished_.load(std::memory_order_acquire) == 0; },
             std::chrono::steady_clock::duration::max());
}

void Pool::drain(int thread) {
  int done = 0;
  for (int offset = 0; offset < threads(); ++offset) {
    std::atomic<uint64_t>& range = shares_[(thread + offset) % threads()].range;
    for (uint64_t seen = range.load(std::memory_order_relaxed);;) {
      const int first = static_cast<int>(static_cast<uint32_t>(seen)), left = static_cast<int>(seen >> 32) - first;
      if (left == 0) break;
      // A claim waits for the thread's stores to land, so it takes many tasks while many are left.
      const int count = 1 + left / kClaimedFraction;
      if (!range.compare_exchange_weak(seen, seen + count, std::memory_order_acquire)) continue;
      for (int task = first; task < first + count; ++task) call_(body_, task, thread);
      done += count;
      seen += count;
    }
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void Pool::work(int thread) {
  for (uint64_t seen = 0;;) {
    const auto has_news = [&] { return jobs_ != seen; };
    if (!spin_until(has_news, kStayAwake)) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, has_news);
      --sleepers_;
    }
    seen = jobs_;
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace unmask

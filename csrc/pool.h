// A thread pool for jobs that last microseconds.
//
// Threads claim tasks instead of meeting at a barrier: a job ends when its tasks are done, whoever did them.
// So a thread that loses its core to the HTTP loop or another program holds nobody up between tasks.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace unmask {

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls body(task, thread) for each task in [0, count). The caller works too, as thread 0.
  template <class Body>
  void run(int count, const Body& body) {
    if (count == 1 || threads() == 1) {
      for (int task = 0; task < count; ++task) body(task, 0);
      return;
    }
    run(count, &body, [](const void* it, int task, int thread) { (*static_cast<const Body*>(it))(task, thread); });
  }

 private:
  using Call = void (*)(const void* body, int task, int thread);

  // Each thread starts on its own stretch of tasks, so that it reads memory as one stream.
  struct alignas(64) Share {
    std::atomic<uint64_t> range{0};  // end << 32 | next: a claim is valid by itself, however late it comes
  };

  void run(int count, const void* body, Call call);
  void drain(int thread);
  void work(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  const void* body_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<uint64_t> jobs_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace unmask

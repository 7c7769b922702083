#include "threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace engine {
namespace {

constexpr int kMaxThreads = 256, kJobStep = 2 * kMaxThreads;
// The bytes between values that different threads write. Many processors fetch cache lines in pairs.
constexpr int kApart = 128;
// Long enough to span the host's work between two steps, since waking a sleeper costs more than a small kernel.
constexpr auto kWaitBeforeSleep = std::chrono::microseconds(1000);

// XLA's threads flush denormals. The pool's must too, or a result would depend on which thread computed it.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(read()) { write(saved_ | kFlags); }
  ~FlushDenormals() { write(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlags = 0x8040;
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t flags) { _mm_setcsr(flags); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlags = 1 << 24;
  static uint64_t read() {
    uint64_t flags;
    asm volatile("mrs %0, fpcr" : "=r"(flags));
    return flags;
  }
  static void write(uint64_t flags) { asm volatile("msr fpcr, %0" : : "r"(flags)); }
#else
#error "The native kernels need x86-64 or AArch64"
#endif
  const uint64_t saved_;
};

// Spins briefly, then offers the core to any other thread that wants it. Returns whether `ready` came true.
template <class Ready>
bool spin_until(Ready ready) {
  for (int spin = 0; spin < 128; ++spin) {
    if (ready()) return true;
#ifdef __x86_64__
    _mm_pause();
#else
    asm volatile("isb");  // Most cores treat `yield` as no instruction at all.
#endif
  }
  std::this_thread::yield();
  return false;
}

// The thread pool. A job never waits for a worker to join, but only for those that did join to finish. So if a core is
// busy with something else, the other threads take its tasks.
class Pool {
 public:
  // Returns false, having run nothing, while another device's kernel holds the pool.
  bool try_run(int threads, int64_t count, Task task, const void* context) {
    std::unique_lock<std::mutex> owner(owner_, std::try_to_lock);
    if (!owner) return false;
    while (workers_ < threads - 1) std::thread(&Pool::work, this, ++workers_).detach();
    for (int t = 0; t < threads; ++t) {
      shares_[t].next.store(count * t / threads, std::memory_order_relaxed);
      shares_[t].end = count * (t + 1) / threads;
    }
    // Every worker is reading this cache line, so its fields are written together.
    task_ = task, context_ = context;
    job_ = ++jobs_ * kJobStep + threads;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    drain(0, threads);
    job_ = jobs_ * kJobStep;
    for (int t = 1; t < threads; ++t)
      while (!spin_until([&] { return !shares_[t].is_inside; })) continue;
    return true;
  }

 private:
  void drain(int thread, int threads) {
    for (int offset = 0; offset < threads; ++offset) {
      Share& share = shares_[(thread + offset) % threads];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const int64_t index = share.next.fetch_add(1, std::memory_order_relaxed);
        if (index < share.end) task_(context_, index);
      }
    }
  }

  void wait_past(uint64_t seen) {
    const auto moved = [&] { return job_ != seen; };
    if (spin_until(moved)) return;
    const auto deadline = std::chrono::steady_clock::now() + kWaitBeforeSleep;
    while (std::chrono::steady_clock::now() < deadline)
      if (spin_until(moved)) return;
    std::unique_lock<std::mutex> lock(sleep_);
    ++sleepers_;
    wake_.wait(lock, moved);
    --sleepers_;
  }

  void work(int thread) {
    FlushDenormals flush;
    for (uint64_t seen = 0;;) {
      wait_past(seen);
      seen = job_;
      const int threads = seen % kJobStep;
      if (thread >= threads) continue;
      shares_[thread].is_inside = true;
      if (job_ == seen) drain(thread, threads);
      shares_[thread].is_inside.store(false, std::memory_order_release);
    }
  }

  struct alignas(kApart) Share {
    std::atomic<int64_t> next;
    int64_t end;
    // Whether its worker is in a job. One count of them all would pass from core to core, twice for each worker.
    std::atomic<bool> is_inside{false};
  } shares_[kMaxThreads];
  // The job's number times kJobStep, plus its thread count while it is open. The task changes only between jobs.
  alignas(kApart) std::atomic<uint64_t> job_{0};
  uint64_t jobs_ = 0;
  Task task_ = nullptr;
  const void* context_ = nullptr;
  alignas(kApart) std::atomic<int> sleepers_{0};
  int workers_ = 0;
  std::mutex owner_, sleep_;
  std::condition_variable wake_;
};

}  // namespace

void run_tasks(int threads, int64_t count, Task task, const void* context) {
  static Pool* const pool = new Pool;  // Never destroyed: its workers outlive static destructors.
  FlushDenormals flush;
  const int useful = std::min<int64_t>({threads, count, kMaxThreads});
  if (useful > 1 && pool->try_run(useful, count, task, context)) return;
  for (int64_t index = 0; index < count; ++index) task(context, index);
}

void* scratch_bytes(Scratch which, size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> buffers[static_cast<int>(Scratch::kTask) + 1];
  std::vector<Line>& buffer = buffers[static_cast<int>(which)];
  const size_t lines = bytes / sizeof(Line) + 1;
  if (buffer.size() < lines) buffer = std::vector<Line>(lines);
  return buffer.data();
}

}  // namespace engine

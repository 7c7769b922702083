// The kernels' thread pool and scratch memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace engine {

using Task = void (*)(const void* context, int64_t index);

// Runs task(context, i) for each i below count, with denormals flushed to zero, and returns when all are done.
// Each thread starts on a contiguous share of the indices and then helps with the others'.
void run_tasks(int threads, int64_t count, Task task, const void* context);

template <class Body>
void parallel_for(int threads, int64_t count, const Body& body) {
  run_tasks(threads, count, [](const void* context, int64_t i) { (*static_cast<const Body*>(context))(i); }, &body);
}

// The task whose data is worth prefetching during this one: the next, or itself if the next starts another thread's
// share. That thread would read it again, and with few tasks for each thread the waste would be most of the traffic.
constexpr int64_t task_after(int64_t task, int64_t count, int threads) {
  const int64_t next = task + 1, share = (next * threads + count - 1) / count;
  return count * share / threads == next ? task : next;
}

// With fewer tasks, the threads that finish first would wait a long time for the last.
constexpr int kTasksPerThread = 4;

// How many threads a pass over this many floats is worth. Handing work to another core costs about a microsecond.
constexpr int threads_for(int64_t floats, int most) { return floats / 4096 < most ? floats / 4096 + 1 : most; }

// A thread's buffers: three for what it prepares for all tasks of a call, and four for the task it is running.
enum class Scratch { kTiles, kBands, kInputs, kQueries, kPartials, kValues, kTask };

// Returns this thread's buffer, aligned to a cache line. Another call for the same buffer may move it.
void* scratch_bytes(Scratch which, size_t bytes);

}  // namespace engine

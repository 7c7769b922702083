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

// A thread's buffers: three for what it prepares for all tasks of a call, and one for the task that it is running.
enum class Scratch { kTiles, kBands, kInputs, kTask };

// This thread's buffer, aligned to a cache line. Asking for it again may move it.
void* scratch_bytes(Scratch which, size_t bytes);

}  // namespace engine

// Stands in for the thread pool. It runs a job's tasks one after another, and records each one's instructions.
#include <vector>

#include "calls.h"
#include "threads.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

int64_t instructions;  // task_counts.py makes the kernels add to this.

namespace engine {

// Only the AVX2 kernels are built.
const Kernels portable{}, avx512{}, avx512_vnni{}, avx512_bf16{};

static void (*report_job)(int threads, const int64_t* tasks, int64_t count);

void count_tasks(int threads, int64_t count, Task task, const void* context) {
  const int64_t start = instructions;
  std::vector<int64_t> tasks(count);
  for (int64_t index = 0; index < count; ++index) {
    const int64_t before = instructions;
    task(context, index);
    tasks[index] = instructions - before;
  }
  if (threads < 2 || count < 2) return;  // The pool leaves such a job to the calling thread.
  instructions = start;
  report_job(threads, tasks.data(), count);
}

EXPORT void report_jobs_to(decltype(report_job) report) { report_job = report; }

// The instructions outside any shared job, since the last call.
EXPORT int64_t take_serial_instructions() {
  const int64_t serial = instructions;
  instructions = 0;
  return serial;
}

}  // namespace engine

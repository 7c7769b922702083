// Runs under qemu. It loads the Arm build of libkernels.so, its one argument, and makes the calls that host.cpp sends.
#include <dlfcn.h>

#include <cstdlib>
#include <memory>
#include <vector>

#include "link.h"

namespace {

const Link host{stdin, stdout};

[[noreturn]] void fail(const char* message) {
  fprintf(stderr, "%s\n", message);
  exit(1);
}

void call(XLA_FFI_Handler* handler) {
  std::vector<std::unique_ptr<char[]>> copies;
  XLA_FFI_CallFrame* frame;
  walk(frame, [&](auto*& pointer, size_t bytes) {
    void* copy = copies.emplace_back(new char[bytes]).get();
    host.receive(copy, bytes);
    pointer = static_cast<std::remove_reference_t<decltype(pointer)>>(copy);
  });
  XLA_FFI_Api api{};
  api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* error) -> XLA_FFI_Error* { fail(error->message); };
  frame->api = &api;
  handler(frame);
  each_result(*frame, [](const void* data, size_t bytes) { host.send(data, bytes); });
}

}  // namespace

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) fail(dlerror());
  while (fflush(stdout), ungetc(getchar(), stdin) != EOF) {
    const std::string name = host.receive_text();
    void* function = dlsym(library, name.c_str());
    if (name == "jax_engine_source_hash") {
      host.send_text(reinterpret_cast<const char* (*)()>(function)());
    } else if (name == "jax_engine_supports") {
      host.send_text(reinterpret_cast<bool (*)(const char*)>(function)(host.receive_text().c_str()) ? "yes" : "no");
    } else {
      call(reinterpret_cast<XLA_FFI_Handler*>(function));
    }
  }
}

// Stands in for libkernels.so, and passes every call to the program that the variable GUEST names. See guest.cpp.
#include <spawn.h>
#include <sys/socket.h>
#include <unistd.h>

#include <mutex>

#include "link.h"

namespace {

Link start_guest() {
  int ends[2];
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (int stream : {STDIN_FILENO, STDOUT_FILENO}) posix_spawn_file_actions_adddup2(&actions, ends[1], stream);
  const char* command[] = {"sh", "-c", "exec $GUEST", nullptr};
  posix_spawnp(nullptr, command[0], &actions, nullptr, const_cast<char**>(command), environ);
  close(ends[1]);
  return {fdopen(ends[0], "r"), fdopen(ends[0], "w")};
}

const Link guest = start_guest();
std::mutex turn;

XLA_FFI_Error* relay(const char* name, XLA_FFI_CallFrame* frame) try {
  if (frame->extension_start) {  // XLA asks each handler for its version when it is registered.
    reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata->api_version = {
        XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    return nullptr;
  }
  std::lock_guard lock(turn);
  guest.send_text(name);
  walk(frame, [](const void* data, size_t bytes) { guest.send(data, bytes); });
  each_result(*frame, [](void* data, size_t bytes) { guest.receive(data, bytes); });
  return nullptr;
} catch (const std::exception& error) {
  XLA_FFI_Error_Create_Args failure{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, error.what(),
                                    XLA_FFI_Error_Code_INTERNAL};
  return frame->api->XLA_FFI_Error_Create(&failure);
}

}  // namespace

#define RELAY(name) \
  extern "C" XLA_FFI_Error* name(XLA_FFI_CallFrame* frame) { return relay(#name, frame); }

RELAY(jax_engine_linear)
RELAY(jax_engine_quantize)
RELAY(jax_engine_route)
RELAY(jax_engine_sort_by_expert)
RELAY(jax_engine_combine)
RELAY(jax_engine_norm)
RELAY(jax_engine_gated_norm)
RELAY(jax_engine_attend)
RELAY(jax_engine_attend_bidirectional)
RELAY(jax_engine_attend_block)
RELAY(jax_engine_convolve)
RELAY(jax_engine_recur)
RELAY(jax_engine_sample)
RELAY(jax_engine_allocate)
RELAY(jax_engine_pack)

extern "C" bool jax_engine_supports(const char* set) {
  std::lock_guard lock(turn);
  guest.send_text(__func__), guest.send_text(set);
  return guest.receive_text() == "yes";
}

extern "C" const char* jax_engine_source_hash() {
  std::lock_guard lock(turn);
  guest.send_text(__func__);
  static std::string hash;
  return (hash = guest.receive_text()).c_str();
}

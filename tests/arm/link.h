// Carries XLA's call frames between two processes. Both architectures lay these structs out alike.
#pragma once

#include <cstdio>
#include <stdexcept>
#include <string>

#include "xla/ffi/api/c_api.h"

inline size_t width_of(XLA_FFI_DataType type) {
  if (type == XLA_FFI_DataType_PRED || type == XLA_FFI_DataType_U8) return 1;
  if (type == XLA_FFI_DataType_S8 || type == XLA_FFI_DataType_F8E4M3FN || type == XLA_FFI_DataType_F8E8M0FNU) return 1;
  if (type == XLA_FFI_DataType_U16 || type == XLA_FFI_DataType_BF16 || type == XLA_FFI_DataType_F16) return 2;
  if (type == XLA_FFI_DataType_S32 || type == XLA_FFI_DataType_U32 || type == XLA_FFI_DataType_F32) return 4;
  throw std::runtime_error("the link does not know XLA's data type " + std::to_string(type));
}

inline size_t size_of(const XLA_FFI_Buffer& buffer) {
  size_t bytes = width_of(buffer.dtype);
  for (int64_t axis = 0; axis < buffer.rank; ++axis) bytes *= buffer.dims[axis];
  return bytes;
}

struct Link {
  FILE *in, *out;

  void send(const void* data, size_t bytes) const {
    if (fwrite(data, 1, bytes, out) != bytes) throw std::runtime_error("the other end of the link has gone");
  }

  void receive(void* data, size_t bytes) const {
    fflush(out);
    if (fread(data, 1, bytes, in) != bytes) throw std::runtime_error("the other end of the link has gone");
  }

  void send_text(const std::string& text) const { send(text.c_str(), text.size() + 1); }

  std::string receive_text() const {
    std::string text;
    for (char letter; receive(&letter, 1), letter;) text += letter;
    return text;
  }
};

// Calls visit(pointer, bytes) for the frame and all that it points to, parents first. The sender writes each, and the
// receiver points each at its own copy. Results go too, since one that aliases an operand is updated in place.
template <class Visit>
void walk(XLA_FFI_CallFrame*& frame, Visit visit) {
  const auto array = [&](auto*& items, size_t count) { visit(items, count * sizeof *items); };
  const auto buffers = [&](auto*& types, void**& items, int64_t count) {
    array(types, count), array(items, count);
    for (int64_t i = 0; i < count; ++i) {
      visit(items[i], sizeof(XLA_FFI_Buffer));
      auto& buffer = *static_cast<XLA_FFI_Buffer*>(items[i]);
      array(buffer.dims, buffer.rank);
      visit(buffer.data, size_of(buffer));
    }
  };
  array(frame, 1);
  buffers(frame->args.types, frame->args.args, frame->args.size);
  buffers(frame->rets.types, frame->rets.rets, frame->rets.size);
  XLA_FFI_Attrs& attributes = frame->attrs;
  array(attributes.types, attributes.size), array(attributes.names, attributes.size);
  array(attributes.attrs, attributes.size);
  for (int64_t i = 0; i < attributes.size; ++i) {
    array(attributes.names[i], 1);
    array(attributes.names[i]->ptr, attributes.names[i]->len);
    void*& value = attributes.attrs[i];
    if (attributes.types[i] == XLA_FFI_AttrType_STRING) {
      visit(value, sizeof(XLA_FFI_ByteSpan));
      auto& text = *static_cast<XLA_FFI_ByteSpan*>(value);
      array(text.ptr, text.len);
    } else {
      visit(value, sizeof(XLA_FFI_Scalar));
      auto& scalar = *static_cast<XLA_FFI_Scalar*>(value);
      visit(scalar.value, width_of(scalar.dtype));
    }
  }
}

template <class Visit>
void each_result(const XLA_FFI_CallFrame& frame, Visit visit) {
  for (int64_t i = 0; i < frame.rets.size; ++i) {
    const auto& buffer = *static_cast<XLA_FFI_Buffer*>(frame.rets.rets[i]);
    visit(buffer.data, size_of(buffer));
  }
}

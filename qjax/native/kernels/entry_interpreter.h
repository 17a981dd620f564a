// The entry point of the interpreter.
#pragma once
#include "ffi.h"
#include "interpreter.h"

namespace qjax {

// Arguments: the code, then its inputs. Results: its outputs, then its scratch memory.
QJAX_EXPORT XLA_FFI_Error* qjax_interpret(XLA_FFI_CallFrame* frame) {
  if (answered_query(frame)) return nullptr;
  static thread_local Reserve reserve;
  char** slots = (char**)reserve.get((frame->args.size + frame->rets.size) * sizeof(char*));
  if (!slots) return out_of_memory(frame);
  int count = 0;
  for (int i = 0; i < frame->args.size; i++) slots[count++] = (char*)argument(frame, i).data;
  for (int i = 0; i + 1 < frame->rets.size; i++) slots[count++] = (char*)((const XLA_FFI_Buffer*)frame->rets.rets[i])->data;
  slots[count] = (char*)result(frame, frame->rets.size - 1);
  interpreter::run(slots);
  return nullptr;
}

}  // namespace qjax

// The entry points of the forward pass.
#pragma once
#include "call.h"
#include "ffi.h"

namespace qjax {

// The program's buffers are the arguments from `first` on, then the results.
inline XLA_FFI_Error* execute(const XLA_FFI_CallFrame* frame, const Program& program, int first) {
  static thread_local Reserve reserve;
  char** buffers = (char**)reserve.get((frame->args.size + frame->rets.size) * sizeof(char*));
  if (!buffers) return out_of_memory(frame);
  int count = 0;
  for (int i = first; i < frame->args.size; i++) buffers[count++] = (char*)argument(frame, i).data;
  for (int i = 0; i < frame->rets.size; i++) buffers[count++] = (char*)result(frame, i);
  const int64_t samples = samples_in(argument(frame, first));
  return samples ? share(frame, start_call(program, buffers, samples, pool_threads(frame))) : nullptr;
}

QJAX_EXPORT int64_t qjax_pack(const Outline* outline, const void* const* arrays, char* to) {
  return pack(outline, arrays, to);
}

// Arguments: a packed program, then its inputs.
QJAX_EXPORT XLA_FFI_Error* qjax_run(XLA_FFI_CallFrame* frame) {
  if (answered_query(frame)) return nullptr;
  return execute(frame, *(const Program*)argument(frame, 0).data, 1);
}

// For weights that are known only now. Arguments: the outline of one step, its numbers, its weights, its inputs.
QJAX_EXPORT XLA_FFI_Error* qjax_pack_and_run(XLA_FFI_CallFrame* frame) {
  if (answered_query(frame)) return nullptr;
  static thread_local Reserve reserve;
  const Outline* outline = (const Outline*)argument(frame, 0).data;
  const void* arrays[] = {argument(frame, 1).data, argument(frame, 2).data};
  const int64_t size = pack(outline, nullptr, nullptr);
  char* program = reserve.get(size);
  if (!program) return out_of_memory(frame);
  memset(program, 0, size);
  pack(outline, arrays, program);
  return execute(frame, *(const Program*)program, 3);
}

}  // namespace qjax

// The entry point of the backward pass.
#pragma once
#include "ffi.h"
#include "gradient_call.h"

namespace qjax {

// The arguments and the results are the fields of gradient::Buffers. Unwanted results are empty.
QJAX_EXPORT XLA_FFI_Error* qjax_gradient(XLA_FFI_CallFrame* frame) {
  if (answered_query(frame)) return nullptr;
  const void* addresses[gradient::kBuffers];
  const int arguments = frame->args.size;
  for (int i = 0; i < gradient::kBuffers; i++)
    addresses[i] = i < arguments ? argument(frame, i).data : result(frame, i - arguments);
  return share(frame, gradient::start_call(addresses, pool_threads(frame)));
}

}  // namespace qjax

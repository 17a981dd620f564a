// The entry points of the backward pass.
#pragma once
#include "ffi.h"
#include "gradient_simple.h"

namespace qjax {

// Arguments: the outline of one step, then the fields of gradient::Operands. Unwanted results are empty.
QJAX_EXPORT XLA_FFI_Error* qjax_gradient(XLA_FFI_CallFrame* frame) {
  if (answered_query(frame)) return nullptr;
  const Description& step = *(const Description*)((const Outline*)argument(frame, 0).data + 1);
  auto bytes = [=](int index) { return (const int8_t*)argument(frame, index).data; };
  const gradient::Operands operands{
      *(const gradient::Numbers*)bytes(1), (const float*)bytes(2), bytes(3), bytes(4), bytes(5), (const float*)bytes(6),
      (float*)result(frame, 0), (float*)result(frame, 1), (float*)result(frame, 2)};
  return share(frame, gradient::start_call(step, operands, samples_in(argument(frame, 6)), pool_threads(frame)));
}

}  // namespace qjax

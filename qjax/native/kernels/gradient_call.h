// The choice among the backward passes.
#pragma once
#include "gradient_convolution.h"
#include "gradient_dense.h"
#include "gradient_depthwise.h"
#include "gradient_elementwise.h"
#include "gradient_pooling.h"
#include "gradient_rows.h"
#include "gradient_winograd.h"

namespace qjax::gradient {

constexpr int kBuffers = sizeof(Buffers) / sizeof(void*);

// From the addresses of the `Buffers`, in order. The caller releases the result.
inline Tasks* start_call(const void* addresses, int threads) {
  const Buffers buffers = load<Buffers>(addresses);
  switch (buffers.header->kind) {
    case Kind::kConvolution:
      if (Winograd::pays(buffers.sizes<Windows>())) return new Winograd(buffers, threads);
      return new Convolution(buffers, threads);
    case Kind::kDepthwise: return new Depthwise(buffers, threads);
    case Kind::kDense: return new Dense(buffers, threads);
    case Kind::kMaxPool:
    case Kind::kAveragePool: return new Pool(buffers, threads);
    case Kind::kMean: return new Mean(buffers, threads);
    case Kind::kSoftmax: return new Softmax(buffers, threads);
    case Kind::kTable: return new Table(buffers, threads);
    case Kind::kSigmoid: return new Sigmoid(buffers, threads);
    case Kind::kQuantize: return new Quantize(buffers, threads);
    default: return new Binary(buffers, threads);
  }
}

}  // namespace qjax::gradient

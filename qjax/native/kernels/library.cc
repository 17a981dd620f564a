// The library's entry points. They use the FFI's C interface, which compiles seconds faster than the C++ one.
#include <sys/mman.h>
#include <unistd.h>

#include "call.h"
#include "gradient_simple.h"
#include "xla/ffi/api/c_api.h"

#define QJAX_EXPORT extern "C" __attribute__((visibility("default")))

namespace qjax {
namespace {

void discard(const XLA_FFI_CallFrame* frame, XLA_FFI_Error* error) {
  XLA_FFI_Error_Destroy_Args args{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  frame->api->XLA_FFI_Error_Destroy(&args);
}

XLA_FFI_Error* out_of_memory(const XLA_FFI_CallFrame* frame) {
  XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr,
                                 "qjax's native kernels ran out of memory", XLA_FFI_Error_Code_RESOURCE_EXHAUSTED};
  return frame->api->XLA_FFI_Error_Create(&args);
}

// XLA calls each handler once to ask which version of the interface it was built for.
bool answered_query(const XLA_FFI_CallFrame* frame) {
  if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata) return false;
  XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
  metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
  metadata->traits = 0;
  metadata->state_type_id = XLA_FFI_TypeId{0};
  return true;
}

int pool_threads(const XLA_FFI_CallFrame* frame) {
  int64_t threads = 1;
  XLA_FFI_ThreadPool_NumThreads_Args args{XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, nullptr, frame->ctx, &threads};
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_ThreadPool_NumThreads(&args)) discard(frame, error);
  return int(threads);
}

const XLA_FFI_Buffer& argument(const XLA_FFI_CallFrame* frame, int index) {
  return *(const XLA_FFI_Buffer*)frame->args.args[index];
}

// Each array that changes with the sample is [..., one sample].
int64_t samples_in(const XLA_FFI_Buffer& buffer) {
  int64_t samples = 1;
  for (int axis = 0; axis + 1 < buffer.rank; axis++) samples *= buffer.dims[axis];
  return samples;
}

// XLA takes a large buffer fresh from the system in every call, and touching it one small page after another
// takes longer than most kernels. So ask for huge pages, as NumPy does for its own arrays.
void prefer_huge_pages(const XLA_FFI_Buffer& buffer) {
#ifdef MADV_HUGEPAGE
  const int64_t element = buffer.dtype == XLA_FFI_DataType_F32 ? 4 : 1;
  const int64_t bytes = samples_in(buffer) * buffer.dims[buffer.rank - 1] * element;
  if (bytes < 4 << 20) return;
  const uintptr_t page = sysconf(_SC_PAGESIZE), start = uintptr_t(buffer.data), first = (start + page - 1) & -page;
  madvise((void*)first, (start + bytes - first) & -page, MADV_HUGEPAGE);
#endif
}

void* result(const XLA_FFI_CallFrame* frame, int index) {
  const XLA_FFI_Buffer& buffer = *(const XLA_FFI_Buffer*)frame->rets.rets[index];
  prefer_huge_pages(buffer);
  return buffer.dims[buffer.rank - 1] ? buffer.data : nullptr;
}

XLA_FFI_Error* share(const XLA_FFI_CallFrame* frame, Tasks* tasks) {
  if (!tasks->prepare()) return tasks->release(), out_of_memory(frame);
  auto help = [](void* shared) {
    ((Tasks*)shared)->help();
    ((Tasks*)shared)->release();
  };
  for (int i = 0; i < tasks->helpers(); i++) {
    tasks->retain();
    XLA_FFI_ThreadPool_Schedule_Args args{XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr, frame->ctx, help, tasks};
    if (XLA_FFI_Error* error = frame->api->XLA_FFI_ThreadPool_Schedule(&args)) discard(frame, error), help(tasks);
  }
  tasks->lead();
  tasks->release();
  return nullptr;
}

// The program's buffers are the arguments from `first` on, then the results.
XLA_FFI_Error* execute(const XLA_FFI_CallFrame* frame, const Program& program, int first) {
  static thread_local Reserve reserve;
  char** buffers = (char**)reserve.get((frame->args.size + frame->rets.size) * sizeof(char*));
  if (!buffers) return out_of_memory(frame);
  int count = 0;
  for (int i = first; i < frame->args.size; i++) buffers[count++] = (char*)argument(frame, i).data;
  for (int i = 0; i < frame->rets.size; i++) buffers[count++] = (char*)result(frame, i);
  const int64_t samples = samples_in(argument(frame, first));
  return samples ? share(frame, start_call(program, buffers, samples, pool_threads(frame))) : nullptr;
}

}  // namespace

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

// Runs only the innermost loop of a convolution, on data that never leaves the first-level cache, and returns
// its count of multiply-adds: the peak that benchmarks cite.
QJAX_EXPORT int64_t qjax_peak(int64_t rounds) {
  constexpr int kWords = 64, kWidth = kTileVectors * kLanes;
  struct {
    Step step;
    int32_t offsets[1];
    alignas(64) int32_t inputs[kWords], weights[(1 + kWords) * kWidth], sums[kTileRows * kWidth];
  } data = {};
  data.step.taps = 1, data.step.tap_words = kWords, data.step.out_channels = kWidth;
  data.step.offsets = (char*)data.offsets - (char*)&data.step;
  const char* pixels[kTileRows];
  for (const char*& pixel : pixels) pixel = (const char*)data.inputs;
  for (int64_t round = 0; round < rounds; round++) {
    convolution::block<kTileVectors>(data.step, kTileVectors, pixels, kTileRows, data.weights, data.sums);
    asm volatile("" : : "r"(&data) : "memory");
  }
  return rounds * kTileRows * kWidth * kWords * kGroup;
}

}  // namespace qjax

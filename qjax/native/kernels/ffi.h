// What every entry point needs of XLA. This is the FFI's C interface, which compiles seconds faster than the C++ one.
#pragma once
#include <sys/mman.h>
#include <unistd.h>

#include "tasks.h"
#include "xla/ffi/api/c_api.h"

#define QJAX_EXPORT extern "C" __attribute__((visibility("default")))

namespace qjax {

inline void discard(const XLA_FFI_CallFrame* frame, XLA_FFI_Error* error) {
  XLA_FFI_Error_Destroy_Args args{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  frame->api->XLA_FFI_Error_Destroy(&args);
}

inline XLA_FFI_Error* out_of_memory(const XLA_FFI_CallFrame* frame) {
  XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr,
                                 "qjax's native kernels ran out of memory", XLA_FFI_Error_Code_RESOURCE_EXHAUSTED};
  return frame->api->XLA_FFI_Error_Create(&args);
}

// XLA calls each handler once to ask which version of the interface it was built for.
inline bool answered_query(const XLA_FFI_CallFrame* frame) {
  if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata) return false;
  XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
  metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
  metadata->traits = 0;
  metadata->state_type_id = XLA_FFI_TypeId{0};
  return true;
}

inline int pool_threads(const XLA_FFI_CallFrame* frame) {
  int64_t threads = 1;
  XLA_FFI_ThreadPool_NumThreads_Args args{XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, nullptr, frame->ctx, &threads};
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_ThreadPool_NumThreads(&args)) discard(frame, error);
  return int(threads);
}

inline const XLA_FFI_Buffer& argument(const XLA_FFI_CallFrame* frame, int index) {
  return *(const XLA_FFI_Buffer*)frame->args.args[index];
}

// Each array that changes with the sample is [..., one sample].
inline int64_t samples_in(const XLA_FFI_Buffer& buffer) {
  int64_t samples = 1;
  for (int axis = 0; axis + 1 < buffer.rank; axis++) samples *= buffer.dims[axis];
  return samples;
}

// XLA takes a large buffer fresh from the system in every call, and touching it one small page after another
// takes longer than most kernels. So ask for huge pages, as NumPy does for its own arrays.
inline void prefer_huge_pages(const XLA_FFI_Buffer& buffer) {
#ifdef MADV_HUGEPAGE
  const int64_t element = buffer.dtype == XLA_FFI_DataType_F32 ? 4 : buffer.dtype == XLA_FFI_DataType_S16 ? 2 : 1;
  const int64_t bytes = samples_in(buffer) * buffer.dims[buffer.rank - 1] * element;
  if (bytes < 256 << 10) return;
  // Results lie side by side in XLA's buffer, so the advice is for each huge page that this one touches.
  const uintptr_t page = 2 << 20, start = uintptr_t(buffer.data), first = start & -page;
  madvise((void*)first, (start + bytes - first + page - 1) & -page, MADV_HUGEPAGE);
#endif
}

inline void* result(const XLA_FFI_CallFrame* frame, int index) {
  const XLA_FFI_Buffer& buffer = *(const XLA_FFI_Buffer*)frame->rets.rets[index];
  prefer_huge_pages(buffer);
  return buffer.dims[buffer.rank - 1] ? buffer.data : nullptr;
}

inline XLA_FFI_Error* share(const XLA_FFI_CallFrame* frame, Tasks* tasks) {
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

}  // namespace qjax

"""The source of a self-test, which runs a model's test vectors in TFLM on a board."""

import string

from ai_edge_litert import schema_py_generated as schema

from qjax.graph import Graph

from .arena import fast_scratch_size
from .operators import operator_names

_SOURCE = string.Template("""\
// Runs the test vectors of $header on the board:
//
//   alignas(${MACRO}_ALIGNMENT) static uint8_t arena[${MACRO}_ARENA_SIZE];
//   const char* failure = ${name}_self_test(arena, sizeof arena);
//
// It keeps nothing, so it can be called again, and the arena is free afterwards.
#include "$header"

#include <math.h>
#include <string.h>

$driver_header#include "tensorflow/lite/micro/micro_allocator.h"
#include "tensorflow/lite/micro/micro_interpreter.h"
#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"
#include "tensorflow/lite/micro/micro_resource_variable.h"

$stamp_check
namespace {

template <typename T, size_t N>
bool Matches(const TfLiteTensor* tensor, const T (&expected)[N]) {
  return tensor->bytes == sizeof expected && memcmp(tensor->data.raw, expected, sizeof expected) == 0;
}
$float_comparison
}  // namespace

const char* ${name}_self_test(uint8_t* arena, size_t arena_size) {
  if (reinterpret_cast<uintptr_t>(arena) % ${MACRO}_ALIGNMENT != 0) return "the arena is not aligned";
  if (reinterpret_cast<uintptr_t>(${name}_data) % ${MACRO}_ALIGNMENT != 0) return "the model is not aligned";
  if (arena_size < ${MACRO}_ARENA_SIZE) return "the arena is too small";
$fast_memory_check
  tflite::MicroMutableOpResolver<${MACRO}_OPERATOR_COUNT> resolver;
  if (!${MACRO}_ADD_OPERATORS(resolver)) return "an operator cannot be registered";

  // Some kernels take what the arena holds as their first state.
  memset(arena, 0, ${MACRO}_ARENA_SIZE);
  tflite::MicroAllocator* allocator = tflite::MicroAllocator::Create(arena, ${MACRO}_ARENA_SIZE);
  tflite::MicroResourceVariables* variables = nullptr;
  if (${MACRO}_RESOURCE_VARIABLE_COUNT > 0) {
    variables = tflite::MicroResourceVariables::Create(allocator, ${MACRO}_RESOURCE_VARIABLE_COUNT);
  }
  tflite::MicroInterpreter interpreter(tflite::GetModel(${name}_data), resolver, allocator, variables);
  if (interpreter.AllocateTensors() != kTfLiteOk) return "$allocation_failure";

  for (int test = 0; test < ${MACRO}_TEST_COUNT; ++test) {
$copy_inputs
    if (interpreter.Invoke() != kTfLiteOk) return "$invoke_failure";
$compare_outputs
  }
  return nullptr;
}
""")

_FLOAT_COMPARISON = """
// This model computes in float, whose last bits depend on the core and the compiler.
template <size_t N>
bool Matches(const TfLiteTensor* tensor, const float (&expected)[N]) {
  float largest = 0;
  for (float value : expected) largest = isfinite(value) ? fmaxf(largest, fabsf(value)) : largest;
  for (size_t i = 0; i < N; ++i) {
    const float value = tensor->data.f[i];
    const bool same = value == expected[i] || (isnan(value) && isnan(expected[i]));
    if (!same && !(fabsf(value - expected[i]) <= 1e-4f * largest)) return false;
  }
  return true;
}
"""

_FAST_MEMORY_CHECK = string.Template("""
  // Without fast memory the driver lays the fast scratch over the start of the arena, and reports no error.
  ethosu_driver* driver = ethosu_reserve_driver();
  if (driver == nullptr) return "the NPU's driver is not started";
  const bool has_fast_memory = driver->fast_memory != 0 && driver->fast_memory_size >= ${MACRO}_FAST_SCRATCH_SIZE;
  ethosu_release_driver(driver);
  if (!has_fast_memory) return "ethosu_init was not given ${MACRO}_FAST_SCRATCH_SIZE bytes of fast memory";
""")


def self_test_source(name: str, header: str, stamp_check: str, graph: Graph, model: schema.ModelT) -> str:
    """`graph` is read from `model`. `name` must be an identifier, and `header` a plain name."""
    macro, on_npu = name.upper(), "ethos-u" in operator_names(model)
    needs_fast_memory = fast_scratch_size(model) > 0
    results = (tensor for node in graph.nodes if node.op != "DEQUANTIZE" for tensor in node.outputs)
    computes_in_float = any(tensor.dtype == "float32" for tensor in results)
    differs = "differs; check the driver's cache hooks and the memory regions" if on_npu else "differs"
    return _SOURCE.substitute(
        name=name,
        MACRO=macro,
        header=header,
        stamp_check=stamp_check,
        driver_header='#include "ethosu_driver.h"\n' if needs_fast_memory else "",
        float_comparison=_FLOAT_COMPARISON if computes_in_float else "",
        fast_memory_check=_FAST_MEMORY_CHECK.substitute(MACRO=macro) if needs_fast_memory else "",
        allocation_failure="AllocateTensors failed"
        + ("; is TFLM built with its Ethos-U kernel?" if on_npu else ""),
        invoke_failure="Invoke failed" + ("; was the model compiled for this very NPU?" if on_npu else ""),
        copy_inputs="\n".join(
            f"    memcpy(interpreter.input({i})->data.raw, {name}_test_input_{i}[test], "
            f"sizeof {name}_test_input_{i}[test]);"
            for i in range(len(graph.inputs))
        ),
        compare_outputs="\n".join(
            f'    if (!Matches(interpreter.output({i}), {name}_test_output_{i}[test])) return "output {i} {differs}";'
            for i in range(len(graph.outputs))
        ),
    )

// Runs the kernels without XLA, for processors that Python does not run on here, and under sanitizers.
// Standard input holds cases, each a count of arrays and then the arrays with their lengths. Every array
// gets an allocation of exactly its size. The results go to standard output.
#ifdef QJAX_EMULATED_INTRINSICS
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include "emulated_avx512.h"
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#ifndef _mm512_cvtepi8_epi32  // Older versions of SIMDe lack it.
static __m512i _mm512_cvtepi8_epi32(__m128i bytes) {
  __m512i low = _mm512_castsi256_si512(_mm256_cvtepi8_epi32(bytes));
  return _mm512_inserti64x4(low, _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8)), 1);
}
#endif
#endif

#include <stdio.h>

#include <thread>
#include <vector>

#include "call.h"
#include "gradient_call.h"

using namespace qjax;
using Array = std::vector<char>;
constexpr int kThreads = 3;
static std::vector<std::thread> helpers;

static bool read_count(int64_t& count) { return fread(&count, sizeof count, 1, stdin) == 1; }

// As in XLA's pool, nobody waits for a helper, which may start when the operands are gone.
static void share(Tasks* tasks) {
  if (!tasks->prepare()) abort();
  for (int i = 0; i < tasks->helpers(); i++) {
    const std::chrono::microseconds delay(helpers.size() % 3 ? 0 : 500 << helpers.size() % 7);
    tasks->retain();
    helpers.emplace_back([=] { std::this_thread::sleep_for(delay), tasks->help(), tasks->release(); });
  }
  tasks->lead();
  tasks->release();
}

int main() {
  for (int64_t count, size; read_count(count);) {
    std::vector<Array> arrays;
    std::vector<char*> at;
    while (count-- && read_count(size)) {
      at.push_back(arrays.emplace_back(size).data());
      if (size && fread(at.back(), size, 1, stdin) != 1) abort();
    }
    const int32_t* header = (const int32_t*)at[0];
    const int backward = header[0], samples = header[1], results = header[2];
    const Outline* outline = (const Outline*)at[1];
    if (backward) {
      share(gradient::start_call(&at[1], kThreads));
    } else {
      Array program(pack(outline, nullptr, nullptr));
      pack(outline, (const void* const*)&at[2], program.data());
      share(start_call(*(const Program*)program.data(), &at[2 + 2 * outline->steps], samples, kThreads));
    }
    for (size_t i = arrays.size() - results; i < arrays.size(); i++)
      if (!arrays[i].empty()) fwrite(at[i], 1, arrays[i].size(), stdout);
  }
  for (std::thread& helper : helpers) helper.join();
}

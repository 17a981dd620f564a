// Steps that only move elements, and tables of bytes.
#pragma once
#include "lanes.h"
#include "walk.h"

namespace qjax::simple {

inline Sizes plan(Step& s) {
  const bool scattered = s.kind == kMove && s.view.input_strides[View::kAxes - 1] != 1;
  s.work = scattered ? s.out_height : ceil_div(s.output_size(), kLanes) * 5;
  return {0, s.kind == kTable ? 256 : constant_bytes(s), 0};
}

inline void pack_table(Step& s, const int8_t* table, const int32_t*) {
  memcpy(s.table<char>(s.weights), table, 256);
  s.adds_constant = true;
  for (int i = 0; i < 256; i++) s.adds_constant &= table[i] == int8_t(table[0] + i);
}

inline void pad(const Step& s, const Job& job) {
  const int64_t length = int64_t{s.width} * s.channels, padded = int64_t{s.out_width} * s.channels;
  memset(job.output + job.first * padded, s.padding(), (job.last - job.first) * padded);
  for (int64_t row = job.first; row < job.last; row++) {
    const int64_t y = row % s.out_height - s.top;
    if (y < 0 || y >= s.height) continue;
    memcpy(job.output + row * padded + s.left * s.channels, job.input + (row / s.out_height * s.height + y) * length,
           length);
  }
}

// One input of a concatenation.
inline void join(const Step& s, const Job& job) {
  const int8_t* input = Operands(s, job).input;
  for (int64_t row = job.first; row < job.last; row++)
    memcpy(job.output + row * s.out_width + s.left, input + (s.constant_input ? row % s.height : row) * s.width,
           s.width);
}

template <class T>
void copy_strided(const T* __restrict from, int64_t stride, int64_t count, T* __restrict to) {
  _Pragma("GCC unroll 4") for (int64_t i = 0; i < count; i++) to[i] = from[i * stride];
}

// A transposition or a slice.
inline void move(const Step& s, const Job& job) {
  const int width = s.input_width;
  Walk walk(s.view, job.first, s.input_size() / width, 0);
  const int64_t stride = walk.input_stride();
  for (int64_t at = job.first, count; at < job.last; at += count, walk.next_line()) {
    count = min(walk.rest_of_line(), job.last - at);
    const int8_t* from = job.input + walk.input * width;
    int8_t* to = job.output + at * width;
    if (stride == 1) {
      memcpy(to, from, count * width);
    } else if (width == 1) {
      copy_strided(from, stride, count, to);
    } else {
      copy_strided((const int16_t*)from, stride, count, (int16_t*)to);
    }
  }
}

inline void look_up(const Step& s, const Job& job) {
  const int8_t* table = s.table<int8_t>(s.weights);
  const uint8_t* __restrict input = (const uint8_t*)job.input;
  int8_t* __restrict output = job.output;
  const int8_t constant = table[0];
  if (s.adds_constant) {
    for (int64_t i = job.first, last = job.last; i < last; i++) output[i] = int8_t(input[i] + constant);
  } else {
    const int64_t done = lanes::look_up_bytes(table, job.input + job.first, job.last - job.first, output + job.first);
    for (int64_t i = job.first + done, last = job.last; i < last; i++) output[i] = table[input[i]];
  }
}

}  // namespace qjax::simple

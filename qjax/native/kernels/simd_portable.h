// Any processor: plain loops over the lanes, which are also the definition of the other paths.
#pragma once

namespace qjax {

QJAX_VECTORS(4)
typedef int16_t Element;
constexpr int kGroup = 2, kInputOffset = 0, kInterleaved = 16;
constexpr int kTileRows = 4, kTileVectors = 2;

QJAX_INLINE Ints dot(Ints sum, Ints x, Ints w) {
  Ints products = (Ints)((Shorts)x * (Shorts)w);  // At most 128 * 255 in magnitude.
  return sum + (products >> 16) + ((Ints)((Unsigned)products << 16) >> 16);
}

QJAX_INLINE bool any_below(Ints x, int32_t limit) {
  const Longs below = (Longs)(x < limit);
  return below[0] | below[1];
}

template <Rounding mode>
QJAX_INLINE Ints halves(Ints x, Ints multiplier, Ints shift) {
  Ints result = {};
  for (int i = 0; i < kLanes; i++) {
    int64_t product = int64_t{x[i]} * multiplier[i];
    product += int64_t{1} << 30;
    if (mode == kTwice) product -= x[i] & (int64_t{1} << 31);
    result[i] = int32_t(product >> (32 + shift[i]));
  }
  return result;
}

template <bool halve>
QJAX_INLINE Bytes narrow(const Ints* v, Shorts offset) {
  Bytes result = {};
  for (int i = 0; i < 4 * kLanes; i++) {
    int64_t value = (int64_t{v[i / kLanes][i % kLanes]} + offset[0]) >> halve;
    result[i] = int8_t(value < -128 ? -128 : value > 127 ? 127 : value);
  }
  return result;
}

QJAX_INLINE Ints widen(const int8_t* from, int8_t flip) {
  return Ints{from[0], from[1], from[2], from[3]} ^ int32_t{flip};
}

QJAX_INLINE void interleave(const int8_t* const* rows, int at, int8_t flip, int32_t* to) {
  Element words[kInterleaved][kGroup];
  for (int i = 0; i < kInterleaved; i++)
    for (int row = 0; row < kGroup; row++) words[i][row] = int8_t(rows[row][at + i] ^ flip);
  memcpy(to, words, sizeof words);
}

}  // namespace qjax

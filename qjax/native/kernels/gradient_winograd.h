// The backward pass of a 3x3 convolution at stride 1, with 16 products for each 2x2 outputs instead of 36.
//
// Winograd's form F(2x2, 3x3) of the forward pass is Y = A'[(G w G') * (B' x B)]A for a 4x4 patch x, where the
// middle product is elementwise and is summed over the channels. So at each of the 16 points it is a dense layer.
// The backward pass is that layer's, between the transposes of the three transforms. They only add and halve,
// so the rounding errors stay close to those of the plain sums.
#pragma once
#include "gradient.h"
#include "gradient_product.h"

namespace qjax::gradient {

class Winograd : public Call {
 public:
  // The transforms cost as much as the products of a few channels, and those of the weights as much as a few tiles.
  static bool pays(const Windows& s) {
    const bool fits = s.kernel_height == 3 && s.kernel_width == 3 && s.stride_y == 1 && s.stride_x == 1;
    const bool is_large = min(s.out_height, s.out_width) >= 4 && int64_t{s.samples} * s.out_height * s.out_width >= 128;
    return fits && s.dilation_y == 1 && s.dilation_x == 1 && is_large && min(s.channels, s.out_channels) >= 8;
  }

  Winograd(const Buffers& buffers, int threads)
      : Call(buffers),
        s(buffers.sizes<Windows>()),
        tiles_(ceil_div(s.out_height, 2) * ceil_div(s.out_width, 2)),
        in_pitch_(whole(s.channels)),
        out_pitch_(whole(s.out_channels)),
        in_plane_(spread(kStrip * in_pitch_)),
        out_plane_(spread(kStrip * out_pitch_)),
        weight_plane_(spread(s.out_channels * in_pitch_)) {
    shared_size_ = kPoints * weight_plane_;
    thread_bytes_ = 4 * kPoints * (in_plane_ + out_plane_);
    divide(threads, s.samples, s.samples * tiles_ * 2 * kPoints * s.out_channels * (in_pitch_ / kLanes));
    keep_sums(s.out_channels, io.of_second ? shared_size_ : 0);
  }

  bool prepare() override {
    if (!Call::prepare()) return false;
    for (int64_t o = 0; o < s.out_channels && io.of_input; o++) {
      const Reader weights = weights_of(o);
      for (int64_t c = 0; c < s.channels; c += kLanes) {
        const int lanes = min<int64_t>(kLanes, s.channels - c);
        Floats v[4][4];
        for (int i = 0; i < 9; i++) v[i / 3][i % 3] = weights.reals((o * 9 + i) * s.channels + c, lanes);
        transform<3, 4>(v, [](Floats& a, Floats& b, Floats& c, Floats& d) QJAX_LAMBDA {  // G
          d = c, c = 0.5f * (a + d - b), b += c;
        });
        store_points(v, shared_ + o * in_pitch_ + c, weight_plane_);
      }
    }
    return true;
  }

 private:
  static constexpr int kPoints = 16, kStrip = 2 * kWholeTiles;

  // 2x2 outputs, by the first of them.
  struct Tile {
    int64_t sample;
    int y, x;
  };

  // Maps `from` values to `to` in place, along the columns and then along the rows.
  template <int from, int to, class Map>
  QJAX_INLINE void transform(Floats (&v)[4][4], Map map) {
    QJAX_UNROLL
    for (int j = 0; j < from; j++) map(v[0][j], v[1][j], v[2][j], v[3][j]);
    QJAX_UNROLL
    for (int i = 0; i < to; i++) map(v[i][0], v[i][1], v[i][2], v[i][3]);
  }

  QJAX_INLINE void store_points(const Floats (&v)[4][4], float* to, int64_t plane) {
    QJAX_UNROLL
    for (int i = 0; i < kPoints; i++) store(to + i * plane, v[i / 4][i % 4]);
  }

  QJAX_INLINE void load_points(Floats (&v)[4][4], const float* from, int64_t plane) {
    QJAX_UNROLL
    for (int i = 0; i < kPoints; i++) v[i / 4][i % 4] = load<Floats>(from + i * plane);
  }

  void through(int64_t first, int64_t last, Clip& clip, const Part& part, float* scratch) const override {
    // The cotangents of the patches take the place of the patches, once the weights are done with those.
    float *patches = scratch, *kept = patches + kPoints * in_plane_;
    Tile tiles[kStrip], next{first, 0, 0};
    while (next.sample < last) {
      int count = 0;
      for (; count < kStrip && next.sample < last; count++) {
        tiles[count] = next;
        if ((next.x += 2) >= s.out_width) next.x = 0, next.y += 2;
        if (next.y >= s.out_height) next.y = 0, next.sample++;
      }
      read_cotangents(tiles, count, clip, part.bias, kept);
      if (io.of_second) read_patches(tiles, count, patches);
      for (int point = 0; point < kPoints; point++) {
        const float* g = kept + point * out_plane_;
        float* x = patches + point * in_plane_;
        if (io.of_second) {
          const Strided places{g, 1, out_pitch_, part.own + point * weight_plane_, in_pitch_, true};
          Product<Strided>{places, x, in_pitch_, count}.run(s.out_channels, in_pitch_);
        }
        if (io.of_input) {
          const Strided places{g, out_pitch_, 1, x, in_pitch_, false};
          Product<Strided>{places, shared_ + point * weight_plane_, in_pitch_, s.out_channels}.run(count, in_pitch_);
        }
      }
      if (io.of_input) add_patches(tiles, count, patches);
    }
  }

  void read_cotangents(const Tile* tiles, int count, Clip& shared, float* bias, float* to) const {
    Clip clip = shared;
    const int64_t channels = s.out_channels, row = s.out_width * channels, plane = out_plane_;
    for (int t = 0; t < count; t++, to += out_pitch_) {
      const Tile tile = tiles[t];
      const int64_t at = (tile.sample * s.out_height + tile.y) * row + tile.x * channels;
      const bool below = tile.y + 1 < s.out_height, beside = tile.x + 1 < s.out_width;
      each_vector(channels, [&](int64_t c, int lanes) QJAX_LAMBDA {
        Floats v[4][4];
        v[0][0] = clip.kept(at + c, lanes);
        v[0][1] = beside ? clip.kept(at + channels + c, lanes) : Floats{};
        v[1][0] = below ? clip.kept(at + row + c, lanes) : Floats{};
        v[1][1] = below && beside ? clip.kept(at + row + channels + c, lanes) : Floats{};
        transform<2, 4>(v, [](Floats& a, Floats& b, Floats& c, Floats& d) QJAX_LAMBDA {  // A
          d = -b, c = a - b, b = a + b;
        });
        add_to(bias + c, v[1][1], kLanes);  // This point is the sum of all four.
        store_points(v, to + c, plane);
      });
    }
    shared = clip;
  }

  // Calls `body(value, at)` for each input of a tile's patch that is not padding.
  template <class Body>
  QJAX_INLINE void each_input(const Windows& s, const Tile& tile, Floats (&v)[4][4], Body body) {
    const int y = tile.y - s.top, x = tile.x - s.left;
    const int64_t row = int64_t{s.width} * s.channels, at = (tile.sample * s.height + y) * row + int64_t{x} * s.channels;
    QJAX_UNROLL
    for (int i = 0; i < 4; i++) {
      if (uint32_t(y + i) >= uint32_t(s.height)) continue;
      QJAX_UNROLL
      for (int j = 0; j < 4; j++)
        if (uint32_t(x + j) < uint32_t(s.width)) body(v[i][j], at + i * row + j * s.channels);
    }
  }

  // In steps of the input: `finish` applies its scale.
  void read_patches(const Tile* tiles, int count, float* to) const {
    const Windows sizes = s;
    const Reader input = input_;
    const int64_t plane = in_plane_;
    for (int t = 0; t < count; t++, to += in_pitch_)
      each_vector(sizes.channels, [&](int64_t c, int lanes) QJAX_LAMBDA {
        Floats v[4][4] = {};
        each_input(sizes, tiles[t], v, [&](Floats& value, int64_t at) QJAX_LAMBDA { value = input.steps(at + c, lanes); });
        transform<4, 4>(v, [](Floats& a, Floats& b, Floats& c, Floats& d) QJAX_LAMBDA {  // B'
          const Floats sum = b + c;
          a -= c, d = b - d, c -= b, b = sum;
        });
        store_points(v, to + c, plane);
      });
  }

  void add_patches(const Tile* tiles, int count, const float* from) const {
    const Windows sizes = s;
    const int64_t plane = in_plane_, size = int64_t{s.height} * s.width * s.channels;
    float* to = io.of_input;
    for (int t = 0; t < count; t++, from += in_pitch_) {
      const Tile tile = tiles[t];
      if (!tile.y && !tile.x) memset(to + tile.sample * size, 0, 4 * size);
      each_vector(sizes.channels, [&](int64_t c, int lanes) QJAX_LAMBDA {
        Floats v[4][4];
        load_points(v, from + c, plane);
        transform<4, 4>(v, [](Floats& a, Floats& b, Floats& c, Floats& d) QJAX_LAMBDA {  // B
          const Floats second = b - c + d;
          c += b - a, b = second, d = -d;
        });
        each_input(sizes, tile, v, [&](Floats& value, int64_t at) QJAX_LAMBDA { add_to(to + at + c, value, lanes); });
      });
    }
  }

  void finish() const override {
    Call::finish();
    for (int64_t o = 0; o < s.out_channels && io.of_second; o++)
      for (int64_t c = 0; c < s.channels; c += kLanes) {
        const int lanes = min<int64_t>(kLanes, s.channels - c);
        Floats v[4][4];
        load_points(v, part(0).own + o * in_pitch_ + c, weight_plane_);
        transform<4, 3>(v, [](Floats& a, Floats& b, Floats& c, Floats& d) QJAX_LAMBDA {  // G'
          const Floats half = 0.5f * (b + c);
          a += half, b = 0.5f * (b - c), c = half + d;
        });
        for (int i = 0; i < 9; i++) write(io.of_second + (o * 9 + i) * s.channels + c, v[i / 3][i % 3] * input_.scale, lanes);
      }
  }

  const Windows s;
  const int64_t tiles_, in_pitch_, out_pitch_, in_plane_, out_plane_, weight_plane_;
};

}  // namespace qjax::gradient

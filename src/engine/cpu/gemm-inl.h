// The matrix product of one thread, for matrices that are too large for the cache.
//
// A block of b is packed into panels, and stays in the L2 cache. A strip of a's rows is read in
// place, and stays in L1 while it is multiplied by each panel. Their tile of c is in registers.
// The order of an element's sum depends on the inner size alone, and so not on the threads.

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

constexpr int kStrip = 6;                        // rows
constexpr int kPanel = kRegisters / 8 * kLanes;  // columns
constexpr int kDepth = 384;                      // terms of a block
constexpr int kPacked = kDepth * 192;            // floats of a block

// Cuts `count` evenly into the fewest parts of at most `most`, and rounds their size up to `unit`.
constexpr int even_part(int count, int most, int unit = 1) {
  const int parts = std::max((count + most - 1) / most, 1);
  return ((count + parts - 1) / parts + unit - 1) / unit * unit;
}

// to[k][c] = from[c][k], for a square of kQuad.
HWY_INLINE void transpose_quad(const float* from, ptrdiff_t stride, float* to) {
#if HWY_TARGET == HWY_SCALAR
  *to = *from;
  static_cast<void>(stride);
#else
  const auto row = [&](int i) HWY_ATTR { return hn::LoadU(kQuads, from + i * stride); };
  const auto low = [](auto a, auto b) HWY_ATTR { return hn::InterleaveLower(kQuads, a, b); };
  const auto high = [](auto a, auto b) HWY_ATTR { return hn::InterleaveUpper(kQuads, a, b); };
  hn::Store(low(low(row(0), row(2)), low(row(1), row(3))), kQuads, to);
  hn::Store(high(low(row(0), row(2)), low(row(1), row(3))), kQuads, to + kPanel);
  hn::Store(low(high(row(0), row(2)), high(row(1), row(3))), kQuads, to + 2 * kPanel);
  hn::Store(high(high(row(0), row(2)), high(row(1), row(3))), kQuads, to + 3 * kPanel);
#endif
}

// Into (panels, terms, kPanel), with zeros up to the end of the last vector.
inline void pack(const Operand b, Range terms, Range cols, float* packed) {
  const int depth = terms.size();
  const auto place = [=](size_t k, size_t c) {
    return packed + (c / kPanel * depth + k) * kPanel + c % kPanel;
  };
  const int whole = cols.size() / kLanes * kLanes;
  const int whole_terms = b.transposed ? depth / kQuad * kQuad : depth;
  constexpr int kAhead = 8;  // rows of b in memory
  for (int c = 0; b.transposed && c < whole; c += kQuad) {
    const float* from = b[cols.begin + c] + terms.begin;
    for (int i = 0; i < kQuad; ++i) prefetch(from + (kAhead + i) * b.stride, depth);
    for (int k = 0; k < whole_terms; k += kQuad) transpose_quad(from + k, b.stride, place(k, c));
  }
  for (int k = 0; k < depth; ++k) {
    const int row = terms.begin + k;
    const float* from = b[row] + cols.begin;
    for (int c = 0; !b.transposed && c < whole; c += kLanes) {
      __builtin_prefetch(from + kAhead * b.stride + c);
      store(hn::LoadU(kFloats, from + c), place(k, c));
    }
    if (whole < cols.size()) store(splat(0), place(k, whole));
    for (int c = k < whole_terms ? whole : 0; c < cols.size(); ++c)
      *place(k, c) = b.transposed ? b[cols.begin + c][row] : b[row][cols.begin + c];
  }
}

// c = scale (a b + bias) + (keep ? c : 0)
struct Product {
  Operand a, b;
  Tensor c;
  float scale = 1;
  bool keep = false;
  bool is_padded = false;       // c's last vector may be written whole, with zeros past its columns
  bool is_cached = false;       // b is small and aligned, and not transposed: it needs no packing
  const float* bias = nullptr;  // padded, and added to each row
};

struct Tile {
  const float* a[kStrip];  // a short strip repeats its last row
  ptrdiff_t a_step;        // from one term to the next
  const float* panel;
  ptrdiff_t panel_step;
  int depth;
  const float* bias;
  float* c;
  ptrdiff_t c_stride;
  int rows, cols;
  float scale;
  bool keep;
  const float* ahead;  // what a later strip will read, which is fetched meanwhile
  ptrdiff_t ahead_step;
};

template <int Vectors>
HWY_NOINLINE void multiply_tile(const Tile& tile) {
  Vec sums[kStrip][Vectors];
  DDP_UNROLL for (int r = 0; r < kStrip; ++r) {
    DDP_UNROLL for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = tile.bias != nullptr ? load(tile.bias + v * kLanes) : splat(0);
      __builtin_prefetch(tile.c + r * tile.c_stride + v * kLanes, 1);
    }
  }
  const float* panel = tile.panel;
  const float* ahead = tile.ahead;
  for (ptrdiff_t k = 0, end = tile.depth * tile.a_step; k != end; k += tile.a_step) {
    __builtin_prefetch(ahead);
    ahead += tile.ahead_step;
    Vec b[Vectors];
    DDP_UNROLL for (int v = 0; v < Vectors; ++v) b[v] = load_once(panel + v * kLanes);
    panel += tile.panel_step;
    DDP_UNROLL for (int r = 0; r < kStrip; ++r) {
      const Vec a = splat(tile.a[r][k]);
      DDP_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = hn::MulAdd(a, b[v], sums[r][v]);
    }
  }
  const bool is_whole = tile.cols == Vectors * kLanes;
  const Vec scale = splat(tile.scale);
  HWY_ALIGN float ragged[kStrip][Vectors * kLanes];
  DDP_UNROLL for (int r = 0; r < kStrip; ++r) {
    if (r == tile.rows) break;
    float* to = is_whole ? tile.c + r * tile.c_stride : ragged[r];
    DDP_UNROLL for (int v = 0; v < Vectors; ++v) {
      const Vec kept = tile.keep && is_whole ? hn::LoadU(kFloats, to + v * kLanes) : splat(0);
      hn::StoreU(hn::Add(hn::Mul(scale, sums[r][v]), kept), kFloats, to + v * kLanes);
    }
  }
  for (int r = 0; !is_whole && r < tile.rows; ++r) {
    float* to = tile.c + r * tile.c_stride;
    for (int c = 0; c < tile.cols; ++c) to[c] = ragged[r][c] + (tile.keep ? to[c] : 0);
  }
}

inline void multiply_strip(const Product& op, Range rows, Range terms, Range cols,
                           const float* packed) {
  const Operand& a = op.a;
  Tile tile{};
  tile.a_step = a.transposed ? a.stride : 1;
  tile.panel_step = op.is_cached ? op.b.stride : kPanel;
  tile.depth = terms.size();
  tile.c_stride = op.c.stride;
  tile.rows = rows.size();
  tile.scale = op.scale;
  tile.keep = op.keep || terms.begin > 0;
  for (int r = 0; r < kStrip; ++r) {
    const int row = std::min(rows.begin + r, rows.end - 1);
    tile.a[r] = a.transposed ? a[terms.begin] + row : a[row] + terms.begin;
  }
  const float* ahead_in_columns = tile.a[0] + 32;
  // Read in place, a transposed strip takes a cache line for each term, and L1 cannot keep it.
  float gathered[kDepth][kStrip];
  if (a.transposed && tile.rows == kStrip && cols.size() >= 4 * kPanel) {
    for (int k = 0; k < tile.depth; ++k)
      std::memcpy(gathered[k], tile.a[0] + k * tile.a_step, sizeof gathered[k]);
    for (int r = 0; r < kStrip; ++r) tile.a[r] = gathered[0] + r;
    tile.a_step = kStrip;
  }
  for (int c = 0; c < cols.size(); c += kPanel) {
    tile.panel = op.is_cached ? op.b[terms.begin] + cols.begin + c : packed + c * terms.size();
    tile.bias = op.bias != nullptr && terms.begin == 0 ? op.bias + cols.begin + c : nullptr;
    tile.c = op.c[rows.begin] + cols.begin + c;
    tile.cols = std::min(kPanel, cols.size() - c);
    if (op.is_padded) tile.cols = vectors_in(tile.cols) * kLanes;
    tile.ahead =
        a.transposed ? ahead_in_columns : tile.a[0] + (kStrip + c / kPanel % kStrip) * a.stride;
    // One panel's time is enough to fetch the columns, which would push the strip out again.
    tile.ahead_step = !a.transposed ? 1 : c == 0 ? a.stride : 0;
    for_each_tile<kPanel / kLanes>(
        0, vectors_in(tile.cols), [&]<int Vectors>(int) HWY_ATTR { multiply_tile<Vectors>(tile); });
  }
}

// Computes those rows and columns of c. finish(rows, cols) gets each strip while it is cached.
template <class Finish>
void multiply(const Product& op, Range rows, Range cols, float* packed, const Finish& finish) {
  const int inner = op.a.inner();
  const int depth = std::max(even_part(inner, kDepth), 1);
  const int width = even_part(cols.size(), kPacked / depth / kPanel * kPanel, kPanel);
  for (int c = cols.begin; c < cols.end; c += width) {
    const Range block{c, std::min(c + width, cols.end)};
    for (int k = 0; k == 0 || k < inner; k += depth) {
      const Range terms{k, std::min(k + depth, inner)};
      if (!op.is_cached) pack(op.b, terms, block, packed);
      for (int r = rows.begin; r < rows.end; r += kStrip) {
        const Range strip{r, std::min(r + kStrip, rows.end)};
        multiply_strip(op, strip, terms, block, packed);
        if (terms.end == inner) finish(strip, block);
      }
    }
  }
}

inline void multiply(const Product& op, float* packed) {
  multiply(op, {0, static_cast<int>(op.c.rows())}, {0, op.c.cols()}, packed, [](Range, Range) {});
}

}  // namespace ddp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

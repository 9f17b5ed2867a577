// The types and helpers that all kernels share. Like every -inl.h file here, it is included once
// for each instruction set, so it has no include guard.

HWY_BEFORE_NAMESPACE();
namespace ddp::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::CappedTag<float, kRowAlignment>;
using Vec = hn::Vec<Floats>;

constexpr Floats kFloats;
constexpr int kLanes = hn::MaxLanes(kFloats);
constexpr int kRegisters = HWY_ARCH_X86 && kLanes < 16 ? 16 : 32;

// Samples go through the kernels in blocks of this many, so that what is reused stays in cache.
constexpr int kBlock = 64;

constexpr int vectors_in(int cols) { return (cols + kLanes - 1) / kLanes; }

struct Range {
  int begin;
  int end;

  int size() const { return end - begin; }
};

inline Tensor rows_of(const Tensor& all, Range rows) {
  Tensor part = all;
  part.data = all[rows.begin];
  part.shape[0] = rows.size();
  part.shape[1] = part.shape[2] = 1;
  return part;
}

// An empty range is one empty block, so that a sum over no samples still writes its zeros.
template <class Visit>
HWY_INLINE void for_each_block(Range range, const Visit& visit) {
  do {
    visit(Range{range.begin, std::min(range.begin + kBlock, range.end)});
    range.begin += kBlock;
  } while (range.begin < range.end);
}

// Calls visit(r, c) for each vector.
template <class Visit>
HWY_INLINE void for_each_vector(Range rows, Range cols, const Visit& visit) {
  for (int r = rows.begin; r < rows.end; ++r) {
    for (int c = cols.begin; c < cols.end; c += kLanes) visit(r, c);
  }
}

template <class T>
HWY_INLINE void prefetch(const T* from, ptrdiff_t count) {
  for (ptrdiff_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(from + i);
}

// Takes the cache line away from any other core that has it.
HWY_INLINE void prefetch_to_write(const float* at) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  asm("prefetchw (%0)" : : "r"(at));  // Highway's targets do not let the builtin use it
#else
  __builtin_prefetch(at, 1);
#endif
}

HWY_INLINE Vec splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Vec load(const float* from) { return hn::Load(kFloats, from); }
HWY_INLINE void store(Vec v, float* to) { hn::Store(v, kFloats, to); }
HWY_INLINE void add_to(float* sum, Vec v) { store(hn::Add(load(sum), v), sum); }
HWY_INLINE float sum_of(Vec v) { return hn::GetLane(hn::SumOfLanes(kFloats, v)); }

// The maximum, but a NaN in v stays, which hn::Max would hide.
HWY_INLINE Vec at_least(Vec floor, Vec v) { return hn::IfThenElse(hn::Lt(v, floor), floor, v); }

// Keeps a vector with several uses in a register. GCC would load it again for each use.
HWY_INLINE Vec load_once(const float* from) {
  Vec v = load(from);
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  asm("" : "+v"(v.raw));
#endif
  return v;
}

// Pixels become floats in registers.
HWY_INLINE Vec load(const uint8_t* from) {
  const auto bytes = hn::LoadU(hn::Rebind<uint8_t, Floats>(), from);
  return hn::ConvertTo(kFloats, hn::PromoteTo(hn::Rebind<int32_t, Floats>(), bytes));
}

// Values on their way to zero would pass through denormals, which many processors take a hundred
// cycles over.
HWY_INLINE Vec flush_tiny(Vec v) {
  return hn::IfThenZeroElse(hn::Lt(hn::Abs(v), splat(1e-30F)), v);
}

// Four floats; or one, in portable code without vectors.
using Quads = hn::CappedTag<float, 4>;
constexpr Quads kQuads;
constexpr int kQuad = hn::MaxLanes(kQuads);

// Sums the lanes of kQuad vectors, with half the shuffles that sum_of() takes for them.
HWY_INLINE hn::Vec<Quads> sums_of(const Vec* v) {
#if HWY_TARGET == HWY_SCALAR
  return *v;
#else
  const auto zip = [](Vec a, Vec b) HWY_ATTR {
    return hn::Add(hn::InterleaveLower(kFloats, a, b), hn::InterleaveUpper(kFloats, a, b));
  };
  // Each group of four lanes now holds a part of each of the four sums.
  HWY_ALIGN float parts[kLanes];
  store(zip(zip(v[0], v[2]), zip(v[1], v[3])), parts);
  auto total = hn::Load(kQuads, parts);
  for (int i = 4; i < kLanes; i += 4) total = hn::Add(total, hn::Load(kQuads, parts + i));
  return total;
#endif
}

// Cuts [begin, end) into tiles of at most Max, as even as can be, and calls tile.operator()<Size>
// (first) on each. With its size a constant, a tile's accumulators live in registers.
template <int Max, class Tile>
HWY_INLINE void for_each_tile(int begin, int end, const Tile& tile) {
  const int tiles = (end - begin + Max - 1) / Max;
  // This many tiles have the size Max, and the others are one smaller.
  for (int full = end - begin - tiles * (Max - 1); full > 0; --full, begin += Max) {
    tile.template operator()<Max>(begin);
  }
  if constexpr (Max > 1) {
    if (begin < end) for_each_tile<Max - 1>(begin, end, tile);
  }
}

}  // namespace ddp::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

// Convolutions that the libraries run faster in another shape: see Reshaping.
#include "cuda/image_kernels.h"
#include "cuda/loops.cuh"
#include "engine/ops/small_conv.h"

namespace ddp::cuda {
namespace {

// The stem. A new pixel holds 2 rows, 8 columns and 4 channels of old ones, and its window is 4x1.
constexpr Window kUnfoldedWindow{4, 1, 0};

// A thread takes four old pixels. pixels(n) gives a function of a row, a column and a channel.
template <class Pixels>
struct UnfoldImages {
  Pixels pixels;
  ImageShape shape;
  Tensor to;

  __device__ void operator()(int e) const {
    const Pixel own(to, e / 4);
    const auto value_at = pixels(own, e % 4);
    const int i = 2 * own.row - 3 + e / 2 % 2;
    Floats<16> values;
    DDP_UNROLL for (int k = 0; k < 16; ++k) {
      const int j = 2 * own.col - 3 + e % 2 * 4 + k / 4;
      const bool is_inside =
          i >= 0 && i < shape.height && j >= 0 && j < shape.width && k % 4 < shape.channels;
      values[k] = is_inside ? value_at(i, j, k % 4) : 0;
    }
    store_packed<16>(to.data, 16 * e, to.type == Tensor::bf16, values);
  }
};

struct StoredPixels {
  Tensor x;

  __device__ auto operator()(Pixel own, int /*quarter*/) const {
    return [this, n = own.n](int i, int j, int c) { return x.pixel(n, i, j)[c]; };
  }
};

struct GatheredPixels {
  Gather gather;

  __device__ auto operator()(Pixel own, int quarter) const {
    if (own.row + own.col + quarter == 0)
      gather.labels.as<int32_t>()[own.n] = gather.samples().label(own.n);
    return [this, view = gather.view_of(own.n)](int i, int j, int c) {
      return gather.value_at(view, gather.batch.samples.affine[c], c, i, j);
    };
  }
};

template <class Pixels>
void unfold(const GpuLoops& on, const Pixels& pixels, ImageShape shape, const Tensor& to) {
  for_each<true>(on.stream, 4 * to.rows(), UnfoldImages<Pixels>{pixels, shape, to});
}

// Between filters (out, 7, 7, in) and unfolded ones (out, 8, 8, 4).
struct UnfoldFilters {
  Gradient filters;
  Tensor unfolded;
  bool is_backward;

  __device__ void operator()(int e) const {
    const int i = e / 32 % 8;
    const int j = e / 4 % 8;
    const bool is_inside = i < 7 && j < 7 && e % 4 < filters.cols();
    const int row = (e / 256 * 7 + i) * 7 + j;
    if (!is_backward) unfolded.set(0, e, is_inside ? filters[row][e % 4] : 0);
    if (is_backward && is_inside) filters.put(row, e % 4, unfolded.at(0, e));
  }
};

// Tiny images. The matrix is (y's pixels, out, x's pixels, in), and a thread takes four channels.
struct SpreadFilters {
  Conv op;

  __device__ void operator()(int e) const {
    const Tensor& matrix = op.reshaping.filters;
    const int row = e / (matrix.cols() / 4);
    const int col = e % (matrix.cols() / 4) * 4;
    const Pixel from(op.x, col / op.x.cols());
    const Pixel to(op.y, row / op.y.cols());
    const int i = from.row - op.window.start(to.row);
    const int j = from.col - op.window.start(to.col);
    const int size = op.window.size;
    const bool is_tap = i >= 0 && i < size && j >= 0 && j < size;
    store(matrix, row, col,
          is_tap ? load(op.weight, (row % op.y.cols() * size + i) * size + j, col % op.x.cols())
                 : Vector{});
  }
};

struct FoldFilters {
  ConvBackward op;

  __device__ void operator()(int e) const {
    const int row = e / (op.x.cols() / 4);
    const int c = e % (op.x.cols() / 4) * 4;
    const Pixel tap(op.dweight, row);  // its sample is the output channel
    Vector sum = op.dweight.accumulate ? load(op.dweight, row, c) : Vector{};
    for (int pixel = 0; pixel < op.dy.area(); ++pixel) {
      const int i = op.window.start(pixel / op.dy.width()) + tap.row;
      const int j = op.window.start(pixel % op.dy.width()) + tap.col;
      if (i < 0 || i >= op.x.height() || j < 0 || j >= op.x.width()) continue;
      sum +=
          load(op.dfilters, pixel * op.dy.cols() + tap.n, (i * op.x.width() + j) * op.x.cols() + c);
    }
    store(op.dweight, row, c, sum);
  }
};

Tensor whole_images(const Tensor& all) { return Overlap::columns(all, 0, all.area()); }

// Under a window of 1x1, each pixel is a sample of its own.
Tensor pixels_as_samples(Window window, Tensor all) {
  if (window.size != 1 || window.stride != 1 || !all) return all;
  all.shape[0] = static_cast<int>(all.rows());
  all.shape[1] = all.shape[2] = 1;
  return all;
}

void clear(const GpuLoops& on, const Tensor& all) {
  check(cudaMemsetAsync(all.data, 0, all.bytes(), on.stream), "clearing memory");
}

// The filters meet the images in one piece, so the products take them where they lie.
void multiply_in_place(const GpuLoops& on, const ConvBackward& op) {
  const Tensor x = pixels_as_samples(op.window, op.x);
  const Tensor dy = pixels_as_samples(op.window, op.dy);
  for_each_overlap(op.window, x, dy, [&](const Overlap& part) {
    if (op.dx) {
      if (part.pixels < x.area()) clear(on, op.dx);
      on.blas->multiply({part.of_y(dy)}, {part.of_filters(op.weight)}, /*keep=*/false,
                        part.of_x(pixels_as_samples(op.window, op.dx)));
    }
    if (!op.dweight) return;
    if (part.pixels < op.weight.area() && !op.dweight.accumulate) clear(on, op.dweight);
    on.blas->multiply(transposed(part.of_y(dy)), {part.of_x(x)}, op.dweight.accumulate,
                      part.of_filters(op.dweight));
  });
}

}  // namespace

void run_tuned(const GpuLoops& on, const GatherUnfolded& op) {
  unfold(on, GatheredPixels{op.gather}, op.gather.image, op.images);
}

void run_reshaped(const GpuLoops& on, Convolver* convolver, const Conv& op) {
  const Tensor& filters = op.reshaping.filters;
  if (op.reshaping.kind == Reshaping::unfolded) {
    const Tensor images = op.reshaping.images_for(op.y);
    if (!op.reshaping.is_gathered)
      unfold(on, StoredPixels{op.x}, {op.x.cols(), op.x.height(), op.x.width()}, images);
    for_each<true>(on.stream, filters.size(),
                   UnfoldFilters{{op.weight}, filters, /*is_backward=*/false});
    convolver->convolve(Conv{kUnfoldedWindow, images, filters, {}, op.y});
  } else if (filters) {
    for_each<true>(on.stream, filters.size() / 4, SpreadFilters{op});
    on.blas->multiply({whole_images(op.x)}, transposed(filters), /*keep=*/false,
                      whole_images(op.y));
  } else {
    small_conv(Conv{op.window,
                    pixels_as_samples(op.window, op.x),
                    op.weight,
                    {},
                    pixels_as_samples(op.window, op.y)},
               *on.blas);
  }
}

void run_reshaped(const GpuLoops& on, Convolver* convolver, const ConvBackward& op) {
  const Tensor& filters = op.reshaping.filters;
  if (!filters) return multiply_in_place(on, op);
  if (op.dx)
    on.blas->multiply({whole_images(op.dy)}, {filters}, /*keep=*/false, whole_images(op.dx));
  if (!op.dweight) return;
  if (op.reshaping.kind == Reshaping::unfolded) {
    convolver->convolve(ConvBackward{
        kUnfoldedWindow, op.reshaping.images_for(op.dy), filters, op.dy, {op.dfilters}, {}, {}});
    for_each<true>(on.stream, filters.size(),
                   UnfoldFilters{op.dweight, op.dfilters, /*is_backward=*/true});
  } else {
    on.blas->multiply(transposed(whole_images(op.dy)), {whole_images(op.x)}, /*keep=*/false,
                      op.dfilters);
    for_each<true>(on.stream, op.dweight.size() / 4, FoldFilters{op});
  }
}

}  // namespace ddp::cuda

#include "cuda/conv_fusion.h"

#include <algorithm>

#include "cuda/norm_fusion.h"
#include "engine/ops/dataflow.h"
#include "engine/ops/small_conv.h"

namespace ddp::cuda {
namespace {

bool is_window(Window window, int size, int stride, int pad) {
  return window.size == size && window.stride == stride && window.pad == pad;
}

// Of the operations that read the tensor, the last of that type.
template <class Own>
std::optional<size_t> reader_of(Dataflow& flow, const Tensor& tensor) {
  std::optional<size_t> found;
  for (const size_t reader : flow.readers(tensor)) {
    if (flow[reader].is_any_of<Own>()) found = reader;
  }
  return found;
}

// About a block for each multiprocessor, as far as 48 KB of shared memory allow.
std::optional<Bands> bands_for(const Conv& conv, GpuSize gpu) {
  const int in = conv.x.cols();
  const int out = conv.y.cols();
  if (!is_window(conv.window, 3, 1, 1) || !conv.bias ||
      std::count(std::begin(kDirectChannels), std::end(kDirectChannels), std::pair(in, out)) == 0)
    return std::nullopt;
  const int wanted = std::max(gpu.multiprocessors_for_sums() / conv.x.count(), 1);
  Bands bands{conv.x.height(), conv.x.width(), ((conv.x.height() + 1) / 2 + wanted - 1) / wanted};
  for (; bands.rows > 0; --bands.rows) {
    const int bytes = std::max({bands.convolving_bytes(in, out),
                                in % 2 == 0 ? bands.convolving_bytes(out, in) : 0,
                                bands.weight_gradient_bytes(in, out) + 40 * kDirectThreads});
    if (bytes <= 48 << 10) return bands.count() <= 65535 ? std::optional(bands) : std::nullopt;
  }
  return std::nullopt;
}

// The indices of a convolution, its ReLU and its pool, and then of their backwards if it has any.
std::vector<size_t> direct_members(Dataflow& flow, const Conv& conv, size_t index) {
  const std::optional<size_t> relu_at = reader_of<Activation<Relu>>(flow, conv.y);
  if (!relu_at || !flow.private_producer(conv.y, *relu_at)) return {};
  const Tensor rectified = flow.get_if<Activation<Relu>>(relu_at)->y;
  const std::optional<size_t> pool_at = reader_of<MaxPool>(flow, rectified);
  if (!pool_at || Storage::of(rectified).is_output) return {};
  const MaxPool pool = *flow.get_if<MaxPool>(pool_at);
  const std::optional<size_t> unpool_at = reader_of<MaxPoolBackward>(flow, pool.taps);
  if (!is_window(pool.window, 2, 2, 0) || flow.readers(rectified).size() != (unpool_at ? 2 : 1))
    return {};
  if (!unpool_at) return {index, *relu_at, *pool_at};

  const std::optional<size_t> slope_at = reader_of<ActivationBackward<Relu>>(flow, rectified);
  if (!slope_at) return {};
  const std::optional<size_t> backward_at =
      reader_of<ConvBackward>(flow, flow.get_if<ActivationBackward<Relu>>(slope_at)->dx);
  if (!backward_at || (flow.get_if<ConvBackward>(backward_at)->dx && conv.x.cols() % 2 != 0))
    return {};
  return {index, *relu_at, *pool_at, *unpool_at, *slope_at, *backward_at};
}

int overlaps_of(Window window, const Tensor& x, const Tensor& y) {
  int count = 0;
  for_each_overlap(window, x, y, [&](const Overlap& /*part*/) { ++count; });
  return count;
}

Reshaping reshaping_for(OpList& list, const Conv& conv, bool has_dx, Precision precision) {
  const Tensor& x = conv.x;
  const Tensor& y = conv.y;
  if (is_window(conv.window, 1, 1, 0)) return {Reshaping::product};
  if (is_window(conv.window, 7, 2, 3) && x.cols() <= 4 && y.cols() % 8 == 0 && !has_dx &&
      int64_t{x.count()} * (y.height() + 3) * y.width() * 64 <= INT32_MAX) {
    return {Reshaping::unfolded, list.make({nullptr, {y.cols(), 4, 1, 64}}, {}),
            list.like({x.data, {x.count(), y.height() + 3, y.width(), 64}})};
  }
  // Without tensor cores, cuDNN's deterministic engines are slow on images that are still larger.
  if (x.area() > (precision == Precision::fp32 ? 16 : 4) || x.cols() % 8 != 0 || y.cols() % 8 != 0)
    return {};
  if (overlaps_of(conv.window, x, y) == 1 && y.area() == 1) return {Reshaping::product};
  return {Reshaping::product, list.make({nullptr, {y.area() * y.cols(), x.area() * x.cols()}}, {})};
}

bool may_run_beside(const Op& op, const OnSecondStream& work) {
  const auto* norm = op.get_if<FusedNormBackward>();
  return norm != nullptr && norm->dz.data != work.conv.dy.data;
}

}  // namespace

Replaced fuse_direct_convolutions(OpList& list, GpuSize gpu) {
  Replaced replaced;
  Dataflow flow(list);
  flow.for_each<Conv>([&](const Conv& conv, size_t index) {
    const std::optional<Bands> bands = bands_for(conv, gpu);
    const std::vector<size_t> members =
        bands ? direct_members(flow, conv, index) : std::vector<size_t>();
    if (members.empty()) return;
    Ops& plain = replaced.emplace_back();
    for (const size_t member : members) plain.insert(plain.end(), flow[member]);
    for (size_t i = 1; i < std::min<size_t>(members.size(), 5); ++i) flow.erase(members[i]);

    const Tensor y = plain[2].get_if<MaxPool>()->y;
    const Tensor winners = list.like(y.with_type(Tensor::u8));
    flow.replace(index, DirectConv{*bands, conv.x, conv.weight, conv.bias, y, winners});
    const auto* backward = plain.back().get_if<ConvBackward>();
    if (backward == nullptr) return;
    const Tensor parts(y.data, {y.count(), bands->count(), 10 * conv.x.cols() * y.cols()});
    flow.replace(members.back(),
                 DirectConvBackward{*bands, conv.x, conv.weight, winners,
                                    plain[3].get_if<MaxPoolBackward>()->dy, backward->dweight,
                                    backward->dbias, backward->dx,
                                    backward->dweight ? list.like(parts) : Tensor()});
  });
  return replaced;
}

void reshape_convolutions(OpList& list, Precision precision) {
  Dataflow flow(list);
  flow.for_each<Conv>([&](Conv conv, size_t index) {
    if (!conv.x || flow.readers(conv.weight).size() > 2) return;  // tied weights stay with cuDNN
    const std::optional<size_t> backward_at = reader_of<ConvBackward>(flow, conv.weight);
    std::optional<ConvBackward> backward = flow.get_if<ConvBackward>(backward_at);
    conv.reshaping = reshaping_for(list, conv, backward && backward->dx, precision);
    flow.replace(index, conv);
    if (!backward) return;
    backward->reshaping = conv.reshaping;
    if (backward->dweight && conv.reshaping.filters)
      backward->dfilters = list.like(conv.reshaping.filters);
    flow.replace(*backward_at, *backward);
  });
}

void unfold_while_gathering(OpList& list) {
  Dataflow flow(list);
  flow.for_each<Conv>([&](Conv conv, size_t index) {
    if (conv.reshaping.kind != Reshaping::unfolded) return;
    const std::optional<size_t> source = flow.producer(conv.x, index);
    const std::optional<Gather> gather = flow.get_if<Gather>(source);
    const std::optional<size_t> backward_at = reader_of<ConvBackward>(flow, conv.reshaping.images);
    if (!gather || Storage::of(conv.x).is_output ||
        flow.readers(conv.x).size() != (backward_at ? 2 : 1))
      return;
    conv.reshaping.is_gathered = true;
    flow.replace(*source, GatherUnfolded{*gather, conv.reshaping.images});
    flow.replace(index, conv);
    if (std::optional<ConvBackward> backward = flow.get_if<ConvBackward>(backward_at)) {
      backward->reshaping.is_gathered = true;
      flow.replace(*backward_at, *backward);
    }
  });
}

// A small layer does not fill the GPU, so its weight gradient runs beside its dx and the norm
// before it.
void overlap_weight_gradients(OpList& list) {
  constexpr double kMostMultiplyAdds = 4e9;
  Ops ops;
  std::optional<OnSecondStream> under_way;
  const auto join = [&] {
    if (under_way) ops.emplace_back(JoinStreams{*under_way});
    under_way.reset();
  };
  for (size_t i = 0; i < list.ops.size(); ++i) {
    const Op& op = list.ops[i];
    if (under_way && !may_run_beside(op, *under_way)) join();
    const auto* both = op.get_if<ConvBackward>();
    if (both == nullptr || !both->dweight || both->dbias || !both->dx ||
        static_cast<double>(both->dy.rows()) * static_cast<double>(both->weight.size()) >
            kMostMultiplyAdds) {
      ops.push_back(op);
      continue;
    }
    under_way = OnSecondStream{*both};
    under_way->conv.dx = {};
    const auto* widening = i + 1 < list.ops.size() ? list.ops[i + 1].get_if<Accumulate>() : nullptr;
    if (widening != nullptr && widening->term.data == both->dweight.data) {
      under_way->widening = *widening;
      ++i;
    }
    ConvBackward data_alone = *both;
    data_alone.dweight = {};
    data_alone.dfilters = {};
    ops.insert(ops.end(), {*under_way, data_alone});
  }
  join();
  list.ops = std::move(ops);
}

}  // namespace ddp::cuda

#include "cpu/onednn.h"

#include <omp.h>

#include <dnnl.hpp>
#include <optional>

#include "util/error.h"

namespace ddp {
namespace {

using dnnl::memory;
using Layout = memory::format_tag;

memory::desc floats(const memory::dims& dims, Layout layout) {
  return {dims, memory::data_type::f32, layout};
}

memory::desc describe_images(Images x) {
  return floats({x.count, x.channels, x.height, x.width}, Layout::nhwc);
}

// oneDNN 2 has a step more between a primitive's arguments and its choice of kernel.
template <class Primitive, class... Arguments, class... Hint>
typename Primitive::primitive_desc choose(const dnnl::engine& engine,
                                          const std::tuple<Arguments...>& arguments,
                                          const Hint&... hint) {
  return std::apply(
      [&](const auto&... each) {
#if DNNL_VERSION_MAJOR >= 3
        return typename Primitive::primitive_desc(engine, each..., hint...);
#else
        return
            typename Primitive::primitive_desc(typename Primitive::desc(each...), engine, hint...);
#endif
      },
      arguments);
}

template <class Work>
void on_threads(int threads, const Work& work) {
  omp_set_num_threads(threads);
  try {
    work();
  } catch (const dnnl::error& error) {
    if (error.status == dnnl_out_of_memory) throw std::bad_alloc();
    throw failure("oneDNN failed: {}. --reference does without it.", error.what());
  }
}

}  // namespace

// The primitives for one shape. Those of backward are made at their first use.
class OneDnn::Plan {
 public:
  Plan(const ConvParams& layer, Images x, Images y)
      : x_(describe_images(x)),
        y_(describe_images(y)),
        filter_dims_{y.channels, x.channels, layer.window.size, layer.window.size},
        bias_(layer.bias != nullptr ? floats({y.channels}, Layout::x) : memory::desc()),
        stride_(2, layer.window.stride),
        pad_(2, layer.window.pad),
        forward_choice_(choose<dnnl::convolution_forward>(
            engine_, std::tuple(dnnl::prop_kind::forward_training, kDirect, x_, any_filters(),
                                bias_, y_, stride_, pad_, pad_))),
        forward_(forward_choice_, forward_choice_.weights_desc(), *this, /*outward=*/false) {}

  void forward(const ConvParams& layer, Images x, Images y) {
    forward_.copy.execute(stream_, {{DNNL_ARG_FROM, at(own_filters(), layer.weight)},
                                    {DNNL_ARG_TO, forward_.filters}});
    forward_.primitive.execute(stream_, {{DNNL_ARG_SRC, at(x_, x.data)},
                                         {DNNL_ARG_WEIGHTS, forward_.filters},
                                         {DNNL_ARG_BIAS, at(bias_, layer.bias)},
                                         {DNNL_ARG_DST, at(y_, y.data)}});
  }

  void input_gradient(const ConvParams& layer, Images dy, Images dx) {
    if (!to_input_) {
      const auto choice = choose<dnnl::convolution_backward_data>(
          engine_, std::tuple(kDirect, x_, any_filters(), y_, stride_, pad_, pad_),
          forward_choice_);
      to_input_.emplace(choice, choice.weights_desc(), *this, /*outward=*/false);
    }
    to_input_->copy.execute(stream_, {{DNNL_ARG_FROM, at(own_filters(), layer.weight)},
                                      {DNNL_ARG_TO, to_input_->filters}});
    to_input_->primitive.execute(stream_, {{DNNL_ARG_DIFF_DST, at(y_, dy.data)},
                                           {DNNL_ARG_WEIGHTS, to_input_->filters},
                                           {DNNL_ARG_DIFF_SRC, at(x_, dx.data)}});
  }

  void weight_gradient(Images x, Images dy, float* dweight, float* dbias) {
    if (!to_weights_) {
      const auto choice = choose<dnnl::convolution_backward_weights>(
          engine_, std::tuple(kDirect, x_, any_filters(), bias_, y_, stride_, pad_, pad_),
          forward_choice_);
      to_weights_.emplace(choice, choice.diff_weights_desc(), *this, /*outward=*/true);
    }
    to_weights_->primitive.execute(stream_, {{DNNL_ARG_SRC, at(x_, x.data)},
                                             {DNNL_ARG_DIFF_DST, at(y_, dy.data)},
                                             {DNNL_ARG_DIFF_WEIGHTS, to_weights_->filters},
                                             {DNNL_ARG_DIFF_BIAS, at(bias_, dbias)}});
    to_weights_->copy.execute(stream_, {{DNNL_ARG_FROM, to_weights_->filters},
                                        {DNNL_ARG_TO, at(own_filters(), dweight)}});
  }

 private:
  static constexpr auto kDirect = dnnl::algorithm::convolution_direct;

  // A primitive, the filters in the layout that it likes, and the copy between those and ours.
  struct Pass {
    Pass(const dnnl::primitive_desc& choice, const memory::desc& layout, const Plan& plan,
         bool outward)
        : primitive(choice), filters(layout, plan.engine_) {
      const memory own = plan.at(plan.own_filters(), nullptr);
      copy = outward ? dnnl::reorder(filters, own) : dnnl::reorder(own, filters);
    }

    dnnl::primitive primitive;
    memory filters;
    dnnl::primitive copy;
  };

  memory::desc any_filters() const { return floats(filter_dims_, Layout::any); }
  memory::desc own_filters() const { return floats(filter_dims_, Layout::ohwi); }
  memory at(const memory::desc& layout, float* data) const { return {layout, engine_, data}; }

  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};  // on a CPU, a primitive is done when it returns
  memory::desc x_;
  memory::desc y_;
  memory::dims filter_dims_;
  memory::desc bias_;
  memory::dims stride_;
  memory::dims pad_;
  dnnl::convolution_forward::primitive_desc forward_choice_;
  Pass forward_;
  std::optional<Pass> to_input_;
  std::optional<Pass> to_weights_;
};

OneDnn::OneDnn(int threads) : threads_(threads) {}
OneDnn::~OneDnn() = default;

void OneDnn::multiply(Columns a, Columns b, bool keep, Columns c) const {
  on_threads(threads_, [&] {
    dnnl::error::wrap_c_api(
        dnnl_sgemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', c.rows, c.cols, a.inner(),
                   /*alpha=*/1, a.data, a.stride, b.data, b.stride, keep ? 1 : 0, c.data, c.stride),
        "could not multiply");
  });
}

OneDnn::Plan& OneDnn::plan_for(const ConvParams& layer, Images x, Images y) {
  const auto [size, stride, pad] = layer.window;
  auto& plan = plans_[{x.count, x.height, x.width, x.channels, y.channels, size, stride, pad,
                       layer.bias != nullptr ? 1 : 0}];
  if (!plan) plan = std::make_unique<Plan>(layer, x, y);
  return *plan;
}

void OneDnn::conv_forward(const ConvParams& layer, Images x, Images y) {
  on_threads(threads_, [&] { plan_for(layer, x, y).forward(layer, x, y); });
}

void OneDnn::conv_backward(const ConvParams& layer, Images x, Images dy, Images dx,
                           bool accumulate) {
  on_threads(threads_, [&] {
    Plan& plan = plan_for(layer, x, dy);
    if (dx.data != nullptr) plan.input_gradient(layer, dy, dx);
    if (!accumulate) return plan.weight_gradient(x, dy, layer.dweight, layer.dbias);

    const size_t weights = layer.weight_count(x, dy);
    std::vector<float> more(weights + dy.channels);
    plan.weight_gradient(x, dy, more.data(), layer.bias != nullptr ? &more[weights] : nullptr);
    for (size_t i = 0; i < weights; ++i) layer.dweight[i] += more[i];
    for (int c = 0; layer.bias != nullptr && c < dy.channels; ++c)
      layer.dbias[c] += more[weights + c];
  });
}

}  // namespace ddp

#include "cpu/onednn.h"

#include <omp.h>
#include <sys/mman.h>

#include <dnnl.hpp>
#include <map>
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
  // Its own scratch memory would belong to a thread, and a part may move between threads.
  dnnl::primitive_attr own_scratch;
  own_scratch.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return std::apply(
      [&](const auto&... each) {
#if DNNL_VERSION_MAJOR >= 3
        return typename Primitive::primitive_desc(engine, each..., hint..., own_scratch);
#else
        return typename Primitive::primitive_desc(typename Primitive::desc(each...), own_scratch,
                                                  engine, hint...);
#endif
      },
      arguments);
}

// oneDNN writes the code that it generates without looking whether it got memory for it.
void require_room_for_code() {
  constexpr size_t kBytes = 16 << 20;
  void* room = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) throw std::bad_alloc();
  munmap(room, kBytes);
}

enum Operation { kForward, kBackward, kWeightsAlone, kProduct };

std::array<int, 10> task_of(Operation operation, const ConvParams& layer, Images x, Images y) {
  const auto [size, stride, pad] = layer.window;
  return {operation,  x.count, x.height, x.width, x.channels,
          y.channels, size,    stride,   pad,     layer.bias != nullptr ? 1 : 0};
}

// Into how many bands of rows to cut c for so many tiles. Each tile packs its rows of a and its
// columns of b, so the squarest is the cheapest.
int bands_of(Columns c, int tiles) {
  const auto packed = [&](int bands) { return c.rows / bands + c.cols / (tiles / bands); };
  int best = 1;
  for (int bands = 2; bands <= tiles; ++bands) {
    if (tiles % bands == 0 && packed(bands) < packed(best)) best = bands;
  }
  return best;
}

double work_of(const ConvParams& layer, Images x, Images y) {
  return static_cast<double>(layer.weight_count(x, y)) * static_cast<double>(y.pixels());
}

}  // namespace

// A primitive, the layout that it likes its filters in, and the copy between that and ours.
struct Pass {
  dnnl::primitive primitive;
  memory::desc scratch;
  memory::desc filters;
  dnnl::primitive copy;
};

// The passes for one shape. Each is made at its first use.
struct Plan {
  Plan(const ConvParams& layer, Images input, Images output)
      : x(describe_images(input)),
        y(describe_images(output)),
        filters(floats({output.channels, input.channels, layer.window.size, layer.window.size},
                       Layout::ohwi)),
        any_filters(floats({output.channels, input.channels, layer.window.size, layer.window.size},
                           Layout::any)),
        bias(layer.bias != nullptr ? floats({output.channels}, Layout::x) : memory::desc()),
        stride(2, layer.window.stride),
        pad(2, layer.window.pad) {}

  static constexpr auto kDirect = dnnl::algorithm::convolution_direct;

  auto forward_choice(const dnnl::engine& engine) const {
    return choose<dnnl::convolution_forward>(
        engine, std::tuple(dnnl::prop_kind::forward_training, kDirect, x, any_filters, bias, y,
                           stride, pad, pad));
  }
  auto input_choice(const dnnl::engine& engine) const {
    return choose<dnnl::convolution_backward_data>(
        engine, std::tuple(kDirect, x, any_filters, y, stride, pad, pad), forward_choice(engine));
  }
  auto weights_choice(const dnnl::engine& engine) const {
    return choose<dnnl::convolution_backward_weights>(
        engine, std::tuple(kDirect, x, any_filters, bias, y, stride, pad, pad),
        forward_choice(engine));
  }

  memory::desc x;
  memory::desc y;
  memory::desc filters;
  memory::desc any_filters;
  memory::desc bias;
  memory::dims stride;
  memory::dims pad;
  std::optional<Pass> forward;
  std::optional<Pass> to_input;
  std::optional<Pass> to_weights;
};

// Does one part's convolutions. Its buffers serve all layers in turn.
class OneDnn::Worker {
 public:
  void forward(const ConvParams& layer, Images x, Images y) {
    Plan& plan = plan_for(layer, x, y);
    if (!plan.forward) plan.forward = pass_of(plan.forward_choice(engine_), plan);
    run(*plan.forward, {{DNNL_ARG_SRC, at(plan.x, x.data)},
                        {DNNL_ARG_WEIGHTS, filters_for(*plan.forward, plan, layer)},
                        {DNNL_ARG_BIAS, at(plan.bias, layer.bias)},
                        {DNNL_ARG_DST, at(plan.y, y.data)}});
  }

  void input_gradient(const ConvParams& layer, Images dy, Images dx) {
    Plan& plan = plan_for(layer, dx, dy);
    if (!plan.to_input) plan.to_input = pass_of(plan.input_choice(engine_), plan);
    run(*plan.to_input, {{DNNL_ARG_DIFF_DST, at(plan.y, dy.data)},
                         {DNNL_ARG_WEIGHTS, filters_for(*plan.to_input, plan, layer)},
                         {DNNL_ARG_DIFF_SRC, at(plan.x, dx.data)}});
  }

  void weight_gradient(const ConvParams& layer, Images x, Images dy, float* dweight, float* dbias) {
    Plan& plan = plan_for(layer, x, dy);
    if (!plan.to_weights)
      plan.to_weights = pass_of(plan.weights_choice(engine_), plan, /*outward=*/true);
    const memory filters = within(filters_, plan.to_weights->filters);
    run(*plan.to_weights, {{DNNL_ARG_SRC, at(plan.x, x.data)},
                           {DNNL_ARG_DIFF_DST, at(plan.y, dy.data)},
                           {DNNL_ARG_DIFF_WEIGHTS, filters},
                           {DNNL_ARG_DIFF_BIAS, at(plan.bias, dbias)}});
    plan.to_weights->copy.execute(
        stream_, {{DNNL_ARG_FROM, filters}, {DNNL_ARG_TO, at(plan.filters, dweight)}});
  }

  std::vector<float> gradients;  // of the weights and then the biases, to be added to the layer's
  bool has_gradients = false;
  std::exception_ptr error;  // none may leave an OpenMP thread

 private:
  Plan& plan_for(const ConvParams& layer, Images x, Images y) {
    return plans_.try_emplace(task_of(kForward, layer, x, y), layer, x, y).first->second;
  }

  Pass pass_of(const dnnl::primitive_desc& choice, const Plan& plan, bool outward = false) const {
    require_room_for_code();
    const memory::desc layout = outward ? choice.diff_weights_desc(0) : choice.weights_desc(0);
    const memory ours = at(plan.filters, nullptr);
    const memory its = at(layout, nullptr);
    return {dnnl::primitive(choice), choice.scratchpad_desc(), layout,
            outward ? dnnl::reorder(its, ours) : dnnl::reorder(ours, its)};
  }

  memory filters_for(const Pass& pass, const Plan& plan, const ConvParams& layer) {
    memory filters = within(filters_, pass.filters);
    pass.copy.execute(stream_,
                      {{DNNL_ARG_FROM, at(plan.filters, layer.weight)}, {DNNL_ARG_TO, filters}});
    return filters;
  }

  void run(const Pass& pass, std::unordered_map<int, memory> arguments) {
    arguments[DNNL_ARG_SCRATCHPAD] = within(scratch_, pass.scratch);
    pass.primitive.execute(stream_, arguments);
  }

  memory at(const memory::desc& layout, void* data) const { return {layout, engine_, data}; }

  // The buffer grows to hold it.
  memory within(memory& buffer, const memory::desc& layout) const {
    if (!buffer || buffer.get_desc().get_size() < layout.get_size()) buffer = {layout, engine_};
    return at(layout, buffer.get_data_handle());
  }

  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};  // on a CPU, a primitive is done when it returns
  std::map<Task, Plan> plans_;
  memory filters_;
  memory scratch_;
};

OneDnn::OneDnn(ThreadPool& team) : pool_(team) {}
OneDnn::~OneDnn() = default;

// Calls body(worker, begin, end) for each part of [0, count) that is not empty.
template <class Body>
void OneDnn::share(const Task& task, double work, int count, const Body& body) try {
  workers_.resize(pool_.parts(kParallelWork));
  const bool is_new = known_.insert(task).second;
  const auto do_part = [&](int part, int begin, int end) {
    omp_set_num_threads(1);
    try {
      if (is_new) require_room_for_code();
      if (begin < end) body(workers_[part], begin, end);
    } catch (...) {
      workers_[part].error = std::current_exception();
    }
  };
  // While code is generated, no other thread may take the room for it.
  is_new ? pool_.do_alone(work, count, do_part) : pool_.parallel_for_numbered(work, count, do_part);
  for (Worker& worker : workers_) {
    if (worker.error) std::rethrow_exception(std::exchange(worker.error, nullptr));
  }
} catch (const dnnl::error& error) {
  if (error.status == dnnl_out_of_memory) throw std::bad_alloc();
  throw failure("oneDNN failed: {}. --reference does without it.", error.what());
}

void OneDnn::multiply(Columns a, Columns b, bool keep, Columns c) {
  const double work = static_cast<double>(c.rows) * c.cols * a.inner();
  const int tiles = pool_.parts(work);
  const int bands = bands_of(c, tiles);
  const Task task{kProduct, c.rows, c.cols, a.inner(), a.transposed ? 1 : 0, b.transposed ? 1 : 0};
  share(task, work, tiles, [&](Worker& /*worker*/, int tile, int /*end*/) {
    const auto cut = [](int64_t length, int i, int of) {
      return static_cast<int>(length * i / of);
    };
    const int top = cut(c.rows, tile % bands, bands);
    const int bottom = cut(c.rows, tile % bands + 1, bands);
    const int left = cut(c.cols, tile / bands, tiles / bands);
    const int right = cut(c.cols, tile / bands + 1, tiles / bands);
    if (top == bottom || left == right) return;
    dnnl::error::wrap_c_api(
        dnnl_sgemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', bottom - top, right - left,
                   a.inner(), /*alpha=*/1, a.data + top * (a.transposed ? 1 : a.stride), a.stride,
                   b.data + left * (b.transposed ? b.stride : 1), b.stride, keep ? 1 : 0,
                   c.data + top * c.stride + left, c.stride),
        "could not multiply");
  });
}

void OneDnn::conv_forward(const ConvParams& layer, Images x, Images y) {
  share(task_of(kForward, layer, x, y), work_of(layer, x, y), x.count,
        [&](Worker& worker, int begin, int end) {
          worker.forward(layer, x.slice(begin, end - begin), y.slice(begin, end - begin));
        });
}

void OneDnn::conv_backward(const ConvParams& layer, Images x, Images dy, Images dx,
                           bool accumulate) {
  const size_t weights = layer.weight_count(x, dy);
  const size_t biases = layer.bias != nullptr ? dy.channels : 0;
  const Task task = task_of(dx.data != nullptr ? kBackward : kWeightsAlone, layer, x, dy);
  share(task, work_of(layer, x, dy), x.count, [&](Worker& worker, int begin, int end) {
    const Images own_x = x.slice(begin, end - begin);
    const Images own_dy = dy.slice(begin, end - begin);
    if (dx.data != nullptr) worker.input_gradient(layer, own_dy, dx.slice(begin, end - begin));
    if (begin == 0 && !accumulate) {
      return worker.weight_gradient(layer, own_x, own_dy, layer.dweight, layer.dbias);
    }
    std::vector<float>& own = worker.gradients;
    own.resize(std::max(own.size(), weights + biases));
    worker.weight_gradient(layer, own_x, own_dy, own.data(), biases > 0 ? &own[weights] : nullptr);
    worker.has_gradients = true;
  });

  std::vector<const float*> more;
  for (Worker& worker : workers_) {
    if (std::exchange(worker.has_gradients, false)) more.push_back(worker.gradients.data());
  }
  const auto add = [&](float* sums, size_t offset, size_t begin, size_t end) {
    for (const float* part : more) {
#pragma omp simd
      for (size_t i = begin; i < end; ++i) sums[i] += part[offset + i];
    }
  };
  constexpr double kWorkPerSum = 10;  // it is memory that a sum waits for
  pool_.parallel_for(kWorkPerSum * static_cast<double>(weights * more.size()),
                     static_cast<int64_t>(weights),
                     [&](size_t begin, size_t end) { add(layer.dweight, 0, begin, end); });
  add(layer.dbias, weights, 0, biases);
}

}  // namespace ddp

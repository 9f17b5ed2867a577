#include "cpu/onednn.h"

#include <gnu/libc-version.h>
#include <omp.h>
#include <sys/mman.h>

#include <dnnl.hpp>
#include <map>
#include <optional>

#include "cpu/fast_backend.h"
#include "util/error.h"

namespace ddp {
namespace {

using dnnl::memory;
using Layout = memory::format_tag;

memory::desc floats(const memory::dims& dims, Layout layout) {
  return {dims, memory::data_type::f32, layout};
}

memory::desc describe(Tensor images, Layout layout = Layout::nhwc) {
  return floats({images.count(), images.cols(), images.height(), images.width()}, layout);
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
void require_memory_for_code() {
  constexpr size_t kBytes = 16 << 20;
  void* trial = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (trial == MAP_FAILED) throw std::bad_alloc();
  munmap(trial, kBytes);
}

enum Operation { kForward, kBackward, kWeightsAlone, kInputAlone, kProduct };

std::array<int, 10> task_of(Operation operation, const Conv& op) {
  const auto [size, stride, pad] = op.window;
  const auto [count, height, width, channels] = op.x.shape;
  return {operation,   count, height, width, channels,
          op.y.cols(), size,  stride, pad,   op.bias ? 1 : 0};
}

// The same for some of the samples.
Conv part_of(const Conv& op, int begin, int end) {
  end = std::min(end, op.y.count());
  return {op.window, op.x.slice(begin, end - begin), op.weight, op.bias,
          op.y.slice(begin, end - begin)};
}

// Into how many bands of rows to cut c for so many tiles. Each tile packs its rows of a and its
// columns of b, so the squarest is the cheapest.
int bands_of(Tensor c, int tiles) {
  const auto packed = [&](int bands) { return c.rows() / bands + c.cols() / (tiles / bands); };
  int best = 1;
  for (int bands = 2; bands <= tiles; ++bands) {
    if (tiles % bands == 0 && packed(bands) < packed(best)) best = bands;
  }
  return best;
}

double work_of(const Conv& op) { return static_cast<double>(op.weight.size()) * op.y.rows(); }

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
  explicit Plan(const Conv& op)
      : x(describe(op.x)),
        y(describe(op.y)),
        filters(describe(op.weight, Layout::ohwi)),
        any_filters(describe(op.weight, Layout::any)),
        bias(op.bias ? floats({op.y.cols()}, Layout::x) : memory::desc()),
        stride(2, op.window.stride),
        pad(2, op.window.pad) {}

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

// Does one part's convolutions. Its buffers serve all layers in turn. Backward comes as a Conv too,
// with gradients in the places of their tensors.
class OneDnn::Worker {
 public:
  void forward(const Conv& op) {
    Plan& plan = plan_for(op);
    if (!plan.forward) plan.forward = pass_of(plan.forward_choice(engine_), plan);
    run(*plan.forward, {{DNNL_ARG_SRC, at(plan.x, op.x.data)},
                        {DNNL_ARG_WEIGHTS, filters_for(*plan.forward, plan, op.weight)},
                        {DNNL_ARG_BIAS, at(plan.bias, op.bias.data)},
                        {DNNL_ARG_DST, at(plan.y, op.y.data)}});
  }

  void input_gradient(const Conv& op) {
    Plan& plan = plan_for(op);
    if (!plan.to_input) plan.to_input = pass_of(plan.input_choice(engine_), plan);
    run(*plan.to_input, {{DNNL_ARG_DIFF_DST, at(plan.y, op.y.data)},
                         {DNNL_ARG_WEIGHTS, filters_for(*plan.to_input, plan, op.weight)},
                         {DNNL_ARG_DIFF_SRC, at(plan.x, op.x.data)}});
  }

  void weight_gradient(const Conv& op, float* dweight, float* dbias) {
    Plan& plan = plan_for(op);
    if (!plan.to_weights)
      plan.to_weights = pass_of(plan.weights_choice(engine_), plan, /*outward=*/true);
    const memory filters = within(filters_, plan.to_weights->filters);
    run(*plan.to_weights, {{DNNL_ARG_SRC, at(plan.x, op.x.data)},
                           {DNNL_ARG_DIFF_DST, at(plan.y, op.y.data)},
                           {DNNL_ARG_DIFF_WEIGHTS, filters},
                           {DNNL_ARG_DIFF_BIAS, at(plan.bias, dbias)}});
    plan.to_weights->copy.execute(
        stream_, {{DNNL_ARG_FROM, filters}, {DNNL_ARG_TO, at(plan.filters, dweight)}});
  }

  std::vector<float> gradients;  // of the weights and then the biases, to be added to the layer's
  bool has_gradients = false;
  std::exception_ptr error;  // none may leave an OpenMP thread

 private:
  Plan& plan_for(const Conv& op) {
    return plans_.try_emplace(task_of(kForward, op), op).first->second;
  }

  Pass pass_of(const dnnl::primitive_desc& choice, const Plan& plan, bool outward = false) const {
    require_memory_for_code();
    const memory::desc layout = outward ? choice.diff_weights_desc(0) : choice.weights_desc(0);
    const memory ours = at(plan.filters, nullptr);
    const memory its = at(layout, nullptr);
    return {dnnl::primitive(choice), choice.scratchpad_desc(), layout,
            outward ? dnnl::reorder(its, ours) : dnnl::reorder(ours, its)};
  }

  memory filters_for(const Pass& pass, const Plan& plan, Tensor weight) {
    memory filters = within(filters_, pass.filters);
    pass.copy.execute(stream_,
                      {{DNNL_ARG_FROM, at(plan.filters, weight.data)}, {DNNL_ARG_TO, filters}});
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

std::string cpu_libraries() {
  const dnnl::version_t& version = *dnnl::version();
  return fmt::format("oneDNN {}.{}.{}, glibc {}", version.major, version.minor, version.patch,
                     gnu_get_libc_version());
}

OneDnn::OneDnn(ThreadPool& pool, bool is_reproducible)
    : pool_(pool), is_reproducible_(is_reproducible) {}
OneDnn::~OneDnn() = default;

// Calls body(worker, begin, end) for each part of [0, count) that is not empty.
template <class Body>
void OneDnn::split(const Task& task, double work, int count, const Body& body) try {
  workers_.resize(pool_.parts(kParallelWork));
  const bool is_new = known_.insert(task).second;
  const auto do_part = [&](int part, int begin, int end) {
    omp_set_num_threads(1);
    try {
      if (is_new) require_memory_for_code();
      if (begin < end) body(workers_[part], begin, end);
    } catch (...) {
      workers_[part].error = std::current_exception();
    }
  };
  // While code is generated, no other thread may take the memory for it.
  is_new ? pool_.run_alone(work, count, do_part)
         : pool_.parallel_for_numbered(work, count, do_part);
  for (Worker& worker : workers_) {
    if (worker.error) std::rethrow_exception(std::exchange(worker.error, nullptr));
  }
} catch (const dnnl::error& error) {
  if (error.status == dnnl_out_of_memory) throw std::bad_alloc();
  throw failure("oneDNN failed: {}. --reference does without it.", error.what());
}

void OneDnn::multiply(Factor a, Factor b, bool keep, Tensor c) {
  const auto rows = static_cast<int>(c.rows());
  const double work = static_cast<double>(rows) * c.cols() * a.inner();
  const int tiles = pool_.parts(work);
  const int bands = bands_of(c, tiles);
  const Task task{kProduct, rows, c.cols(), a.inner(), a.transposed ? 1 : 0, b.transposed ? 1 : 0};
  split(task, work, tiles, [&](Worker& /*worker*/, int tile, int /*end*/) {
    const auto cut = [](int64_t length, int i, int of) {
      return static_cast<int>(length * i / of);
    };
    const int top = cut(rows, tile % bands, bands);
    const int bottom = cut(rows, tile % bands + 1, bands);
    const int left = cut(c.cols(), tile / bands, tiles / bands);
    const int right = cut(c.cols(), tile / bands + 1, tiles / bands);
    if (top == bottom || left == right) return;
    dnnl::error::wrap_c_api(
        dnnl_sgemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', bottom - top, right - left,
                   a.inner(), /*alpha=*/1, a.transposed ? a[0] + top : a[top], a.stride,
                   b.transposed ? b[left] : b[0] + left, b.stride, keep ? 1 : 0, c[top] + left,
                   c.stride),
        "could not multiply");
  });
}

// To be reproducible, the parts have a fixed size: enough pixels to repay the copy of the filters.
// Their gradients are added in the parts' order, however many threads take them.
OneDnn::Rounds OneDnn::rounds_of(const Conv& op) const {
  if (!is_reproducible_) return {1, op.x.count(), work_of(op)};
  const int each = (1024 + op.y.area() - 1) / op.y.area();
  return {each, each * pool_.parts(kParallelWork), kParallelWork};
}

void OneDnn::convolve(const Conv& all) {
  const Rounds rounds = rounds_of(all);
  for (int first = 0; first < all.x.count(); first += rounds.samples) {
    const Conv op = part_of(all, first, first + rounds.samples);
    split(task_of(kForward, op), rounds.work, (op.x.count() + rounds.each - 1) / rounds.each,
          [&](Worker& worker, int begin, int end) {
            worker.forward(part_of(op, begin * rounds.each, end * rounds.each));
          });
  }
}

void OneDnn::convolve(const ConvBackward& all) {
  const Rounds rounds = rounds_of({all.window, all.x, all.weight, {}, all.dy});
  for (int first = 0; first < all.x.count(); first += rounds.samples) {
    const int count = std::min(rounds.samples, all.x.count() - first);
    ConvBackward op = all;
    for (Tensor* samples : {&op.x, &op.dy, &op.dx}) {
      if (*samples) *samples = samples->slice(first, count);
    }
    op.dweight.accumulate |= first > 0;
    convolve_round(op, rounds);
  }
}

void OneDnn::convolve_round(const ConvBackward& op, const Rounds& rounds) {
  const Conv to_weights{op.window, op.x, op.weight, op.dbias, op.dy};
  const Conv to_input{op.window, op.dx, op.weight, op.dbias, op.dy};
  const size_t weights = op.weight.size();
  const size_t biases = op.dbias.cols();
  const Task task = task_of(!op.dweight ? kInputAlone
                            : op.dx     ? kBackward
                                        : kWeightsAlone,
                            to_weights);
  const int parts = (op.x.count() + rounds.each - 1) / rounds.each;
  split(task, rounds.work, parts, [&](Worker& worker, int begin, int end) {
    begin *= rounds.each;
    end *= rounds.each;
    if (op.dx) worker.input_gradient(part_of(to_input, begin, end));
    if (!op.dweight) return;
    const Conv part = part_of(to_weights, begin, end);
    if (begin == 0 && !op.dweight.accumulate)
      return worker.weight_gradient(part, op.dweight[0], op.dbias[0]);
    std::vector<float>& own = worker.gradients;
    own.resize(std::max(own.size(), weights + biases));
    worker.weight_gradient(part, own.data(), biases > 0 ? &own[weights] : nullptr);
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
  pool_.parallel_for(kWorkPerElement / 3 * static_cast<double>(weights * more.size()),
                     static_cast<int64_t>(weights),
                     [&](size_t begin, size_t end) { add(op.dweight[0], 0, begin, end); });
  add(op.dbias[0], weights, 0, biases);
}

}  // namespace ddp

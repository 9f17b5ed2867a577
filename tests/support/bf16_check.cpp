#include "support/bf16_check.h"

namespace ddp {
namespace {

using Argument = Signature::Argument;
using Types = std::vector<Tensor::Type>;  // one for each of an operation's arguments

// A bf16 has eight bits, so rounding to the nearest is off by at most this share of a value.
constexpr double kBf16Rounding = 0x1p-8;

std::vector<Argument> arguments_of(Op& op) {
  Signature signature = op.signature();
  return {signature.begin(), signature.end()};
}

Types types_of(Op op) {
  Types types;
  for (const Argument& argument : op.signature()) types.push_back(argument.tensor->type);
  return types;
}

bool has_bf16(const Types& types) { return std::ranges::count(types, Tensor::bf16) > 0; }

// On the host, and with the padding.
void convert(const Tensor& from, const Tensor& to) {
  if (from.type == to.type) {
    std::copy_n(from.as<char>(), from.bytes(), to.as<char>());
  } else {
    for (int i = 0, size = from.size(); i < size; ++i) to.set(0, i, from.at(0, i));
  }
}

double largest_in(const Tensor& tensor) {
  float largest = 0;
  for (int i = 0, size = tensor.size(); i < size; ++i)
    largest = fmaxf(largest, fabsf(tensor.at(0, i)));
  return largest;
}

// Whether each form of the operation may leave there what it likes.
bool is_scratch(const Op& op, const Argument& argument) {
  const Tensor* tensor = argument.tensor;
  if (const auto* layer = op.get_if<Linear>())
    return tensor == &layer->y && layer->epilogue.result && !layer->keeps_gelu_input();
  if (const auto* layer = op.get_if<LinearBackward>()) return tensor == &layer->dy && layer->relu_y;
  return argument.is_scratch;
}

// Around a matrix product, values are also rounded on their way to a result: the product before its
// bias, attention's probabilities, a GELU's output, and the partial sums of a library that splits
// the terms. Such an error does not shrink with the element, so this returns how large those values
// get. It is zero for any other result.
double largest_on_the_way(const Op& op, const Argument& result) {
  if (result.access != Signature::kWrite) return 0;
  const double own = largest_in(*result.tensor);
  if (const auto* layer = op.get_if<Linear>())
    return std::max({own, largest_in(layer->bias), largest_in(layer->epilogue.residual)});
  if (const auto* conv = op.get_if<Conv>()) return std::max(own, largest_in(conv->bias));
  const auto* layer = op.get_if<LinearBackward>();
  const bool follows_gelu = layer != nullptr && layer->has_gelu && result.tensor == &layer->dweight;
  return result.is_operand || follows_gelu ? own : 0;
}

// Runs an operation on copies of its tensors: in those types on the GPU, and widened again in the
// plain loops, which know only fp32.
class Bf16Comparison {
 public:
  Bf16Comparison(Backend& gpu, Op op, const Types& types)
      : host_(loops_), device_(gpu), plain_(op), tested_(op) {
    const std::vector<Argument> given = arguments_of(op);
    int samples = 0;
    for (size_t i = 0; i < given.size(); ++i) {
      const Copies& copies = copies_of(*given[i].tensor, types[i]);
      expected_[i].tensor->data = copies.plain.data;
      expected_[i].tensor->type = copies.plain.type;
      actual_[i].tensor->data = copies.tested.data;
      actual_[i].tensor->type = types[i];
      // Mixed precision adds a gradient of bf16 to the array by an operation of its own.
      if (given[i].gradient != nullptr && types[i] == Tensor::bf16)
        expected_[i].gradient->accumulate = actual_[i].gradient->accumulate = false;
      if (given[i].tensor->rank > 1) samples = std::max(samples, given[i].tensor->count());
    }
    for (const auto& [own, fixture] : {std::pair(&plain_, &host_), {&tested_, &device_}}) {
      MicroBatch batch = fixture->batch(samples);
      batch.scores = fixture->put(std::vector<Sums>(2 * kMostLossTerms));
      own->signature().bind(batch);
    }
    loops_.run(plain_);
    gpu.run(tested_);
  }

  // The inputs are compared too, since a kernel must leave them as they were.
  void expect_agreement(int terms) {
    for (size_t i = 0; i < actual_.size(); ++i) {
      const Tensor* tensor = expected_[i].tensor;
      const bool is_overwritten = expected_[i].access == Signature::kRead && is_written(*tensor);
      if (is_overwritten || is_scratch(plain_, expected_[i])) continue;
      const std::string faults = faults_in(*actual_[i].tensor, expected_[i], terms);
      if (!faults.empty()) ADD_FAILURE() << description() << "\nargument " << i << ": " << faults;
    }
  }

  // Scratch memory gets the GPU's values, since that is where a kernel leaves notes for its
  // backward.
  void store_plain_results(Op op) const {
    const std::vector<Argument> given = arguments_of(op);
    for (size_t i = 0; i < given.size(); ++i) {
      const Tensor& result = *given[i].tensor;
      if (given[i].access == Signature::kRead || result.size() == 0) continue;
      if (is_scratch(plain_, expected_[i])) {
        device_.backend.download(result.data, actual_[i].tensor->data, result.bytes());
      } else {
        convert(*expected_[i].tensor, result);
      }
    }
  }

 private:
  struct Copies {
    Tensor plain, tested;
  };

  Tensor converted(const Tensor& tensor, Tensor::Type type) {
    Tensor copy = tensor.with_type(type);
    copy.data = host_.allocate(copy.bytes());
    convert(tensor, copy);
    return copy;
  }

  // Arguments that share their memory and their type still do, as when a kernel works in place.
  const Copies& copies_of(const Tensor& tensor, Tensor::Type type) {
    const auto [entry, is_new] = copies_.try_emplace({tensor.data, tensor.size(), type});
    Copies& copies = entry->second;
    if (!is_new) return copies;
    const Tensor rounded = converted(tensor, type);
    copies.plain = type == Tensor::bf16 ? converted(rounded, Tensor::f32) : rounded;
    copies.tested = rounded;
    copies.tested.data = device_.allocate(rounded.bytes());
    if (rounded.size() > 0)
      device_.backend.upload(copies.tested.data, rounded.data, rounded.bytes());
    return copies;
  }

  bool is_written(const Tensor& tensor) const {
    return std::ranges::any_of(expected_, [&](const Argument& argument) {
      return argument.access != Signature::kRead && argument.tensor->data == tensor.data;
    });
  }

  // Empty if there are none.
  std::string faults_in(Tensor actual, const Argument& plain, int terms) {
    std::vector<char> bytes = device_.get(actual.as<char>(), actual.bytes());
    actual.data = bytes.data();
    const Tensor& expected = *plain.tensor;
    if (expected.type != Tensor::f32)
      return std::equal(bytes.begin(), bytes.end(), expected.as<char>()) ? "" : "integers differ";

    // Beside its own rounding, a result may have fp32's errors, and one unit in the last place of
    // the largest value that was rounded on its way. An input gets neither, and padding is exact.
    const double share = actual.type == Tensor::bf16 ? kBf16Rounding : 0;
    const double slack = plain.access == Signature::kRead
                             ? 0
                             : fp32_tolerance(terms, largest_in(expected)) +
                                   2 * kBf16Rounding * largest_on_the_way(plain_, plain);
    std::string first;
    int faults = 0;
    for (int i = 0, size = actual.size(); i < size; ++i) {
      const double value = actual.at(0, i);
      const double exact = expected.as<float>()[i];
      const double bound = i % actual.stride < actual.cols() ? share * fabs(exact) + slack : 0;
      if (std::isnan(exact) ? std::isnan(value) : fabs(value - exact) <= bound) continue;
      if (++faults > 1) continue;
      first = fmt::format("in row {} and column {} is {}, and not within {} of {}",
                          i / actual.stride, i % actual.stride, value, bound, exact);
    }
    return faults == 0 ? "" : fmt::format("{} elements are wrong. The first {}", faults, first);
  }

  std::string description() const {
    std::string text = name_of(tested_);
    for (const Argument& argument : actual_) {
      const Tensor& tensor = *argument.tensor;
      constexpr const char* kTypes[]{"f32", "bf16", "i32", "u8"};
      text += fmt::format(" {}[{}x{}]", kTypes[tensor.type], tensor.rows(), tensor.cols());
    }
    return text;
  }

  PlainBackend loops_;
  Fixture host_, device_;
  Op plain_, tested_;
  std::vector<Argument> expected_ = arguments_of(plain_);
  std::vector<Argument> actual_ = arguments_of(tested_);
  std::map<std::tuple<void*, ptrdiff_t, Tensor::Type>, Copies> copies_;
};

// The backend is asked, since it leaves some convolutions in fp32.
bool gets_bf16_operands(Backend& gpu, Op op) {
  OpList list;
  for (const Argument& argument : op.signature())
    *argument.tensor = list.make(*argument.tensor, {});
  list.ops = {op};
  gpu.rewrite(list);
  return std::ranges::any_of(list.ops, [](const Op& each) { return has_bf16(types_of(each)); });
}

// Whether it is an activation whose type depends on the operation's neighbours in a model.
bool takes_either_type(Op& op, const Argument& argument) {
  const Tensor* tensor = argument.tensor;
  const bool is_parameter = tensor->rank == 1 || argument.gradient != nullptr;
  if (tensor->type != Tensor::f32 || argument.is_operand || is_parameter) return false;
  if (op.is_any_of<Linear, LinearBackward>()) return true;  // fusion has brought it
  return op.signature().types != Signature::kFp32 && op.visit([&](const auto& own) {
    if constexpr (requires { own.statistics; }) return tensor != &own.statistics;
    if constexpr (requires { own.moments; }) return tensor != &own.moments;
    if constexpr (requires { own.sample_weights; })
      return tensor == &own.logits || tensor == &own.dlogits;
    if constexpr (requires { own.table; }) return tensor != &own.table;
    return true;
  });
}

// First all that can be is bf16. Then each activation in turn is fp32 again, which shows a kernel
// that takes one tensor's type for another's. Large tensors would add only time to that.
std::vector<Types> mixed_types(Backend& gpu, Op op) {
  constexpr ptrdiff_t kMostElements = 1 << 14;
  const std::vector<Argument> arguments = arguments_of(op);
  const bool multiplies = std::ranges::any_of(arguments, &Argument::is_operand);
  if (multiplies && !gets_bf16_operands(gpu, op)) return {};
  Types narrow = types_of(op);
  std::vector<size_t> varied;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const bool is_free = takes_either_type(op, arguments[i]);
    if (is_free || arguments[i].is_operand) narrow[i] = Tensor::bf16;
    if (is_free && arguments[i].tensor->size() <= kMostElements) varied.push_back(i);
  }
  std::vector<Types> all{narrow};
  for (const size_t i : varied) all.emplace_back(narrow)[i] = Tensor::f32;
  std::erase_if(all, std::not_fn(has_bf16));
  return all;
}

}  // namespace

void PlainBesideBf16::run(const Op& op) {
  for (const Types& types : mixed_types(gpu_, op))
    Bf16Comparison(gpu_, op, types).expect_agreement(terms_);
  PlainLike::run(op);
}

void PlainInBf16::run(const Op& op) {
  const Types types = types_of(op);
  if (!has_bf16(types)) return PlainLike::run(op);
  Bf16Comparison comparison(gpu_, op, types);
  comparison.expect_agreement(terms_);
  comparison.store_plain_results(op);
}

}  // namespace ddp

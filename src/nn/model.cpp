#include "nn/model.h"

#include <fmt/format.h>

namespace ddp {
namespace {

std::vector<int> widths_of(const ModelSpec& spec) {
  std::vector<int> widths{spec.features};
  for (const int width : spec.hidden) widths.push_back(width);
  widths.push_back(spec.classes);
  return widths;
}

}  // namespace

double ModelSpec::multiply_adds() const {
  const std::vector<int> widths = widths_of(*this);
  double sum = 0;
  for (size_t i = 1; i < widths.size(); ++i) sum += static_cast<double>(widths[i - 1]) * widths[i];
  return sum;
}

Model::Model(Backend& backend, const ModelSpec& spec, int max_rows)
    : backend_(backend),
      max_rows_(max_rows),
      criterion_(spec.criterion),
      input_(backend, max_rows, spec.features),
      labels_(backend.make<int32_t>(max_rows)) {
  const std::vector<int> widths = widths_of(spec);
  std::vector<std::pair<ParameterLayout::Parameter, ParameterLayout::Parameter>> parameters;
  for (size_t i = 0; i + 1 < widths.size(); ++i) {
    // PyTorch's names. In its Sequential, each ReLU takes an index too.
    const std::string name = spec.hidden.empty() ? "net" : fmt::format("net.{}", 2 * i);
    const int in = widths[i];
    const int out = widths[i + 1];
    const auto weight = layout_.add(name + ".weight", {out, in}, in);
    parameters.emplace_back(weight, layout_.add(name + ".bias", {out}, in));
  }

  weights_ = backend.make<float>(layout_.size());
  gradients_ = backend.make<float>(layout_.size() + 1);
  Dropout dropout = spec.dropout;
  for (const auto& [weight, bias] : parameters) {
    const LinearParams params{.weight = weight.in(weights_.get()),
                              .bias = bias.in(weights_.get()),
                              .dweight = weight.in(gradients_.get()),
                              .dbias = bias.in(gradients_.get()),
                              .relu = layers_.size() < spec.hidden.size()};
    layers_.emplace_back(backend, params, params.relu ? dropout : Dropout{}, max_rows);
    dropout.first_unit += params.weight.rows;
  }
}

Matrix Model::features(const Batch& batch, bool training) {
  Matrix x = input_.top(batch.rows);
  backend_.gather(batch, x, labels_.get());
  for (size_t i = 0; i + 1 < layers_.size(); ++i) {
    x = layers_[i].forward(x);
    if (training) layers_[i].drop(batch, x);
  }
  return x;
}

void Model::backpropagate(const Batch& batch, float scale, GradientSink sink,
                          const std::function<void(size_t)>& finished) {
  size_t i = layers_.size() - 1;
  Linear& head = layers_[i];
  const Matrix dlogits = head.dy(batch.rows);
  int32_t* labels = labels_.get();
  if (i == 0 && backend_.fused_classifier(criterion_, batch, head.params(), dlogits, labels, scale,
                                          sink, loss())) {
    return finished(0);
  }

  const Matrix x = features(batch, /*training=*/true);
  const Matrix dx = dx_of(i, batch.rows);
  if (!backend_.fused_head(criterion_, head.params(), x, labels, scale, dlogits, dx, sink,
                           loss())) {
    backend_.loss_backward(criterion_, head.forward(x), labels, scale, dlogits, loss());
    head.backward(dx, sink);
  }
  while (i > 0) {
    finished(layers_[i].params().dweight.data - gradients_.get());
    --i;
    layers_[i].drop(batch, layers_[i].dy(batch.rows));
    layers_[i].backward(dx_of(i, batch.rows), sink);
  }
  finished(0);
}

void Model::score(const Batch& batch, Score* total) {
  const Matrix logits = layers_.back().forward(features(batch, /*training=*/false));
  backend_.score(criterion_, logits, labels_.get(), total);
}

}  // namespace ddp

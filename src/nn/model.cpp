#include "nn/model.h"

#include <utility>

#include "nn/architectures.h"

namespace ddp {
namespace {

std::unique_ptr<Trunk> make_trunk(const LayerPlace& place, const ModelSpec& spec) {
  const bool augments = spec.augment.crop || spec.augment.flip;
  if (spec.body == ModelSpec::dense && spec.image.channels <= 1 && !augments) return nullptr;
  return std::make_unique<Trunk>(place, spec.augment,
                                 [&](Trunk& trunk) { define_trunk(trunk, spec); });
}

}  // namespace

double ModelSpec::multiply_adds() const {
  if (body != dense) return (body == cnn ? 1.5e3 : 3e4) * image.area();
  double sum = 0;
  for (double in = features; const DenseLayer& layer : dense_layers(*this)) {
    sum += std::exchange(in, layer.width) * layer.width;
  }
  return sum;
}

Model::Model(Backend& backend, const ModelSpec& spec, int max_rows)
    : backend_(backend),
      max_rows_(max_rows),
      criterion_(spec.criterion),
      trunk_(make_trunk({backend, arrays_, max_rows, spec.image}, spec)),
      features_(trunk_ ? static_cast<int>(trunk_->output().features()) : spec.features),
      input_(backend, max_rows, features_),
      labels_(backend.make<int32_t>(max_rows)) {
  if (has_image_layers()) dinput_.emplace(backend, max_rows, features_);
  std::vector<std::pair<ParameterLayout::Parameter, ParameterLayout::Parameter>> parameters;
  for (int in = features_; const auto& [name, out] : dense_layers(spec)) {
    const Init init = Init::for_fan_in(in);
    const auto weight = arrays_.layout.add(name + ".weight", {out, std::exchange(in, out)}, init);
    parameters.emplace_back(weight, arrays_.layout.add(name + ".bias", {out}, init));
  }

  arrays_.weights = backend.make<float>(layout().size());
  arrays_.gradients = backend.make<float>(layout().size() + 1);
  if (!buffers().empty()) arrays_.buffers = backend.make<float>(buffers().size());
  Dropout dropout = spec.dropout;
  for (const auto& [weight, bias] : parameters) {
    const LinearParams params{.weight = weight.in(weights()),
                              .bias = bias.in(weights()),
                              .dweight = weight.in(arrays_.gradients.get()),
                              .dbias = bias.in(arrays_.gradients.get()),
                              .relu = layers_.size() + 1 < parameters.size()};
    layers_.emplace_back(backend, params, params.relu ? dropout : Dropout{}, max_rows);
    dropout.first_unit += params.weight.rows;
  }
}

Matrix Model::features(const Batch& batch, bool training) {
  Matrix x = input_.top(batch.rows);
  if (trunk_) {
    trunk_->forward(batch, training, x, labels_.get());
  } else {
    backend_.gather(batch, x, labels_.get());
  }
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
  if (i == 0 && !trunk_ &&
      backend_.fused_classifier(criterion_, batch, head.params(), dlogits, labels, scale, sink,
                                loss())) {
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
    finished(layers_[i].params().dweight.data - arrays_.gradients.get());
    --i;
    layers_[i].drop(batch, layers_[i].dy(batch.rows));
    layers_[i].backward(dx_of(i, batch.rows), sink);
  }
  finished(layers_[0].params().dweight.data - arrays_.gradients.get());
  if (has_image_layers()) {
    trunk_->backward(dx_of(0, batch.rows), sink.mode == GradientSink::accumulate, finished);
  }
}

Matrix Model::score(const Batch& batch, Score* total) {
  const Matrix logits = layers_.back().forward(features(batch, /*training=*/false));
  backend_.score(criterion_, logits, labels_.get(), total);
  return logits;
}

Tensors Model::random_state_dict(uint64_t seed) const {
  Tensors tensors = layout().random_tensors(seed);
  tensors.merge(arrays_.buffer_layout.random_tensors(seed));
  return tensors;
}

Tensors Model::state_dict() const {
  Tensors tensors = layout().export_tensors(backend_, weights());
  if (arrays_.buffers)
    tensors.merge(arrays_.buffer_layout.export_tensors(backend_, buffers().data()));
  return tensors;
}

void Model::load_state_dict(Tensors tensors) {
  const Tensors statistics = arrays_.buffer_layout.take_own(tensors);
  layout().import_tensors(backend_, tensors, weights());
  if (arrays_.buffers) arrays_.buffer_layout.import_tensors(backend_, statistics, buffers().data());
}

}  // namespace ddp

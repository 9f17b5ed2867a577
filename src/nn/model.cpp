#include "nn/model.h"

#include <utility>

#include "nn/images/trunk.h"

namespace ddp {

Model::Model(Backend& backend, const ModelSpec& spec, int max_rows)
    : backend_(backend),
      max_rows_(max_rows),
      criterion_(spec.criterion),
      features_(spec.features),
      labels_(backend.make<int32_t>(max_rows)) {
  if (!spec.is_dense() || spec.image.channels > 1 || spec.augment.crop || spec.augment.flip) {
    trunk_ = std::make_unique<Trunk>(LayerPlace{backend, arrays_, max_rows, spec.image},
                                     spec.augment, [&](Trunk& own) { define_trunk(own, spec); });
    features_ = static_cast<int>(trunk_->output().features());
  }
  const size_t input_size = Matrix{nullptr, max_rows, features_}.size();
  input_ = backend.make<float>(input_size);
  if (!spec.is_dense()) dinput_ = backend.make<float>(input_size);

  const std::vector<DenseLayer> dense = dense_layers(spec);
  Dropout dropout = spec.dropout;
  for (int in = features_; const auto& [name, out] : dense) {
    const bool relu = layers_.size() + 1 < dense.size();
    layers_.emplace_back(backend, arrays_, max_rows, name, std::exchange(in, out), out, relu,
                         dropout);
    dropout.first_unit += out;
  }
  arrays_.weights = backend.make<float>(layout().size() + 1);
  arrays_.gradients = backend.make<float>(layout().size() + 1);
  if (!buffers().empty()) arrays_.buffers = backend.make<float>(buffers().size());
}

Model::~Model() = default;

Matrix Model::forward_hidden(const Batch& batch, bool training) {
  Matrix x{input_.get(), batch.rows, features_};
  if (trunk_) {
    trunk_->forward(batch, training, x, labels_.get());
  } else {
    backend_.gather(batch, x, labels_.get());
  }
  for (Linear& layer : std::span(layers_).first(layers_.size() - 1)) {
    x = layer.forward(x);
    if (training) layer.drop(batch, x);
  }
  return x;
}

// On a first reading, take the two fused_ calls to return false, as the plain backend's do.
void Model::backpropagate(const Batch& batch, float scale, GradientSink sink,
                          const std::function<void(size_t)>& finished) {
  Linear& head = layers_.back();
  const Matrix dlogits = head.dy(batch.rows);
  int32_t* labels = labels_.get();
  if (layers_.size() == 1 && !trunk_ &&
      backend_.fused_classifier(criterion_, batch, head.params(), dlogits, labels, scale, sink,
                                loss())) {
    return finished(0);
  }

  const Matrix x = forward_hidden(batch, /*training=*/true);
  const Matrix dx = dx_of(layers_.size() - 1, batch.rows);
  if (!backend_.fused_head(criterion_, head.params(), x, labels, scale, dlogits, dx, sink,
                           loss())) {
    backend_.loss_backward(criterion_, head.forward(x), labels, scale, dlogits, loss());
    head.backward(dx, sink);
  }
  finished(head.first_gradient());
  for (size_t i = layers_.size() - 1; i-- > 0;) {
    layers_[i].drop(batch, layers_[i].dy(batch.rows));
    layers_[i].backward(dx_of(i, batch.rows), sink);
    finished(layers_[i].first_gradient());
  }
  if (has_image_layers()) {
    trunk_->backward(dx_of(0, batch.rows), sink.mode == GradientSink::accumulate, finished);
  }
}

Matrix Model::score(const Batch& batch, Score* total) {
  const Matrix logits = layers_.back().forward(forward_hidden(batch, /*training=*/false));
  backend_.score(criterion_, logits, labels_.get(), total);
  return logits;
}

StateDict Model::random_state_dict(uint64_t seed) const {
  StateDict tensors = layout().random_tensors(seed);
  tensors.merge(arrays_.buffer_layout.random_tensors(seed));
  return tensors;
}

StateDict Model::state_dict() const {
  StateDict tensors = layout().export_tensors(backend_, weights());
  if (arrays_.buffers)
    tensors.merge(arrays_.buffer_layout.export_tensors(backend_, buffers().data()));
  return tensors;
}

void Model::load_state_dict(StateDict tensors) {
  const StateDict statistics = arrays_.buffer_layout.take_own(tensors);
  layout().import_tensors(backend_, tensors, weights());
  if (arrays_.buffers) arrays_.buffer_layout.import_tensors(backend_, statistics, buffers().data());
}

}  // namespace ddp

#include "nn/images/trunk.h"

namespace ddp {

Trunk::Trunk(const LayerPlace& place, Augment augment, const std::function<void(Trunk&)>& define)
    : place_(place),
      augment_(augment),
      input_(place.backend.make<float>(place.max_rows * place.input.features())) {
  define(*this);
  std::ptrdiff_t largest = stages_.empty() ? 0 : output().features();
  for (size_t i = 1; i < stages_.size(); ++i) {
    if (stages_[i].layer->needs_room())
      largest = std::max(largest, stages_[i - 1].layer->output().features());
  }
  for (auto& room : rooms_) room = place.backend.make<float>(place.max_rows * largest);
}

void Trunk::forward(const Batch& batch, bool training, Matrix features, int32_t* labels) {
  ImageOps& ops = place_.backend.image_ops();
  Images x{place_.input, batch.rows, input_.get()};
  ops.gather(batch, training ? augment_ : Augment{}, x, labels);
  for (const Stage& stage : stages_) x = stage.layer->forward(x, training);
  ops.flatten_forward(x, features);
}

void Trunk::backward(Matrix dfeatures, bool accumulate,
                     const std::function<void(size_t)>& finished) {
  Images dy{output(), dfeatures.rows, rooms_[0].get()};
  place_.backend.image_ops().flatten_backward(dfeatures, dy);
  for (size_t i = stages_.size(); i-- > 0;) {
    float* room = rooms_[dy.data == rooms_[0].get() ? 1 : 0].get();
    dy = stages_[i].layer->backward(dy, i > 0 ? room : nullptr, accumulate);
    finished(stages_[i].first_gradient);
  }
}

}  // namespace ddp

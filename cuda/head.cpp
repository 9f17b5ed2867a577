#include "cuda/head.h"

#include "engine/ops/dataflow.h"

namespace ddp::cuda {

void fuse_heads(OpList& list) {
  Dataflow flow(list);
  flow.for_each<LinearBackward>([&](const LinearBackward& backward, size_t last) {
    const std::optional<size_t> middle = flow.private_producer(backward.dy, last);
    const std::optional<Loss> loss = flow.get_if<Loss>(middle);
    if (!loss || loss->logits.type != Tensor::f32 || !backward.dbias || backward.has_gelu) return;
    const std::optional<size_t> first = flow.private_producer(loss->logits, *middle);
    const std::optional<Linear> forward = flow.get_if<Linear>(first);
    if (!forward || !forward->epilogue.is_empty() || forward->y.cols() > kMostHeadClasses) return;
    if (!flow.can_move(*first, *middle) || !flow.can_move(last, *middle)) return;
    flow.erase(*first);
    flow.erase(last);
    flow.replace(*middle, Head{*forward, *loss, backward});
  });
}

}  // namespace ddp::cuda

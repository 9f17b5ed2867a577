#include "engine/ops/fusion.h"

#include <map>
#include <optional>
#include <set>
#include <utility>

#include "engine/ops/arguments.h"

namespace ddp {
namespace {

using ReluForward = Activation<Relu>;
using ReluBackward = ActivationBackward<Relu>;

bool is_same(const Tensor& a, const Tensor& b) { return a.data == b.data; }

// A list that is being fused. It knows where each tensor is mentioned, so a question takes no pass
// over the list, and a deep model starts in linear time.
class IndexedOps {
 public:
  explicit IndexedOps(Ops& ops) : ops_(ops), is_gone_(ops.size()) {
    for (size_t i = 0; i < ops.size(); ++i) enter(i);
  }
  IndexedOps(const IndexedOps&) = delete;
  IndexedOps& operator=(const IndexedOps&) = delete;

  // Closes the gaps that joined operations have left.
  ~IndexedOps() {
    size_t kept = 0;
    for (size_t i = 0; i < size(); i = after(i)) std::swap(ops_[kept++], ops_[i]);
    ops_.erase(ops_.begin() + static_cast<ptrdiff_t>(kept), ops_.end());
  }

  size_t size() const { return ops_.size(); }
  const Op& operator[](size_t i) const { return ops_[i]; }
  size_t after(size_t i) const {
    while (++i < size() && is_gone_[i]) {
    }
    return i;
  }

  // An operation is there once for each time that it mentions the tensor.
  const std::multiset<size_t>& users_of(const Tensor& tensor) { return users_[tensor.data]; }

  void replace(size_t i, const Op& op) {
    leave(i);
    ops_[i] = op;
    enter(i);
  }

  void erase(size_t i) {
    leave(i);
    is_gone_[i] = true;
  }

 private:
  void enter(size_t i) {
    for_each_argument<Tensor>(ops_[i], [&](const Tensor& t) { users_[t.data].insert(i); });
  }
  void leave(size_t i) {
    for_each_argument<Tensor>(ops_[i], [&](const Tensor& t) { users_[t.data].erase(i); });
  }

  Ops& ops_;
  std::vector<bool> is_gone_;
  std::map<void*, std::multiset<size_t>> users_;
};

int mentions(IndexedOps& ops, const Tensor& wanted, size_t from = 0) {
  const std::multiset<size_t>& users = ops.users_of(wanted);
  return static_cast<int>(std::distance(users.lower_bound(from), users.end()));
}

// Calls visit() on each Wanted within the operations that mention the tensor.
template <class Wanted, class Visit>
void for_each_user(IndexedOps& ops, const Tensor& tensor, const Visit& visit) {
  for (const size_t i : std::multiset(ops.users_of(tensor))) {
    Op op = ops[i];
    for_each_argument<Wanted>(op, visit);
    ops.replace(i, op);
  }
}

// Whether a tensor only carries one operation's result to the next.
bool is_link(IndexedOps& ops, const Tensor& written, const Tensor& read) {
  return is_same(written, read) && mentions(ops, written) == 2;
}

// Replaces each neighbouring A and B by what join(a, b, the index after them) returns, if anything.
template <class A, class B, class Join>
void join_pairs(IndexedOps& ops, const Join& join) {
  for (size_t i = 0; ops.after(i) < ops.size(); i = ops.after(i)) {
    const size_t next = ops.after(i);
    const A* a = std::get_if<A>(&ops[i]);
    const B* b = std::get_if<B>(&ops[next]);
    const std::optional<Op> both = a && b ? join(*a, *b, next + 1) : std::nullopt;
    if (!both) continue;
    ops.replace(i, *both);
    ops.erase(next);
  }
}

std::optional<Op> only_if(bool condition, const Op& op) {
  return condition ? std::optional(op) : std::nullopt;
}

// The ReLU's backward goes too: no gradient reaches a tap of -1.
void fuse_relu_before_pool(IndexedOps& ops) {
  join_pairs<ReluForward, MaxPool>(ops, [&](ReluForward relu, MaxPool pool, size_t) {
    if (!is_same(relu.y, pool.x)) return std::optional<Op>();
    const int others = mentions(ops, relu.y) - 2;  // its backward, if it has one
    join_pairs<MaxPoolBackward, ReluBackward>(
        ops, [&](MaxPoolBackward unpool, ReluBackward next, size_t) {
          const Tensor link = std::exchange(unpool.dx, next.dx);
          return only_if(others == 1 && is_same(unpool.taps, pool.taps) &&
                             is_same(next.saved, relu.y) && is_link(ops, link, next.dy),
                         unpool);
        });
    pool.x = relu.x;
    pool.relu = true;
    return only_if(mentions(ops, relu.y) == 2, pool);
  });
}

template <class Layer>
void fuse_relu_after(IndexedOps& ops) {
  join_pairs<Layer, ReluForward>(ops, [&](Layer layer, ReluForward relu, size_t) {
    layer.relu = true;
    const Tensor link = std::exchange(layer.y, relu.y);
    return only_if(is_link(ops, link, relu.x), layer);
  });
}

void fuse_shortcuts(IndexedOps& ops) {
  join_pairs<BatchNorm, Add>(ops, [&](BatchNorm norm, Add add, size_t) {
    if (is_same(norm.y, add.b)) std::swap(add.a, add.b);
    norm.shortcut = add.b;
    const Tensor link = std::exchange(norm.y, add.y);
    return only_if(is_link(ops, link, add.a), norm);
  });
}

// These may overwrite the ReLU's dy, so it must have no later use.
void fuse_relu_backward(IndexedOps& ops) {
  join_pairs<ReluBackward, LinearBackward>(
      ops, [&](ReluBackward relu, LinearBackward layer, size_t rest) {
        layer.relu_y = relu.saved;
        const bool fits = is_link(ops, relu.dx, std::exchange(layer.dy, relu.dy));
        return only_if(fits && mentions(ops, relu.dy, rest) == 0, layer);
      });
  join_pairs<ReluBackward, BatchNormBackward>(
      ops, [&](ReluBackward relu, BatchNormBackward norm, size_t rest) {
        if (!is_same(relu.dx, norm.dy) || mentions(ops, relu.dy, rest) > 0)
          return std::optional<Op>();
        for_each_user<BatchNorm>(ops, norm.statistics, [&](const BatchNorm& forward) {
          if (is_same(forward.statistics, norm.statistics)) {
            norm.relu = forward.relu && !forward.shortcut && is_same(forward.y, relu.saved);
          }
        });
        if (!norm.relu) norm.relu_y = relu.saved;
        for_each_user<Tensor>(
            ops, relu.dx, [&](Tensor& t) { t.data = is_same(t, relu.dx) ? relu.dy.data : t.data; });
        norm.dy = relu.dy;
        return std::optional<Op>(norm);
      });
}

// Layer norm works in fp32 whatever it reads and writes.
void fuse_casts(IndexedOps& ops) {
  join_pairs<LayerNorm, Cast>(ops, [&](LayerNorm norm, Cast cast, size_t) {
    const Tensor link = std::exchange(norm.y, cast.y);
    return only_if(is_link(ops, link, cast.x), norm);
  });
  join_pairs<Cast, LayerNormBackward>(ops, [&](Cast cast, LayerNormBackward norm, size_t) {
    const Tensor link = std::exchange(norm.dy, cast.x);
    return only_if(is_link(ops, cast.y, link), norm);
  });
}

// The GELU's input is overwritten in backward, so only the two layers and the GELU may know of it.
void fuse_gelu(IndexedOps& ops) {
  join_pairs<LinearBackward, ActivationBackward<Gelu>>(
      ops, [&](LinearBackward layer, ActivationBackward<Gelu> gelu, size_t rest) {
        bool is_its_input = false;
        for_each_user<Activation<Gelu>>(ops, gelu.saved, [&](const Activation<Gelu>& forward) {
          is_its_input |= is_same(forward.x, gelu.saved) && is_same(forward.y, layer.x);
        });
        const bool fits = is_its_input && !layer.relu_y && is_link(ops, layer.dx, gelu.dy) &&
                          mentions(ops, gelu.saved) == 3 && mentions(ops, gelu.saved, rest) == 0;
        layer.x = gelu.saved;
        layer.dx = gelu.dx;
        return only_if(fits, GeluLinearBackward{gelu.function, layer});
      });
  join_pairs<Linear, Activation<Gelu>>(ops, [&](Linear layer, Activation<Gelu> gelu, size_t) {
    if (layer.relu || !is_same(layer.y, gelu.x)) return std::optional<Op>();
    if (is_link(ops, layer.y, gelu.x)) layer.y = gelu.x = gelu.y;
    return std::optional<Op>(LinearGelu{layer, gelu});
  });
}

void fuse_residuals(IndexedOps& ops) {
  join_pairs<Linear, Add>(ops, [&](Linear layer, Add add, size_t) {
    if (is_same(layer.y, add.b)) std::swap(add.a, add.b);
    if (layer.relu || !is_link(ops, layer.y, add.a)) return std::optional<Op>();
    if (layer.y.type == add.y.type) layer.y = add.a = add.y;
    return std::optional<Op>(LinearAdd{layer, add});
  });
  join_pairs<LayerNormBackward, Add>(ops, [&](LayerNormBackward norm, Add add, size_t) {
    if (!is_link(ops, norm.dx, add.b)) return std::optional<Op>();
    norm.dx = add.b = add.y;
    return std::optional<Op>(LayerNormBackwardAdd{norm, add});
  });
}

}  // namespace

void fuse_layers(Ops& list) {
  IndexedOps ops(list);
  join_pairs<Gather, Flatten>(ops, [&](Gather gather, Flatten flatten, size_t) {
    const Tensor link = std::exchange(gather.x, flatten.rows);
    return only_if(is_link(ops, link, flatten.images), gather);
  });
  fuse_relu_before_pool(ops);
  fuse_shortcuts(ops);
  fuse_relu_after<Linear>(ops);
  fuse_relu_after<BatchNorm>(ops);
  fuse_relu_backward(ops);
  fuse_casts(ops);
  fuse_gelu(ops);
  fuse_residuals(ops);
}

void drop_squares(Ops& ops) {
  for (Op& op : ops) {
    if (std::holds_alternative<Attention>(op) || std::holds_alternative<AttentionBackward>(op))
      for_each_argument<Square>(op, [](Square& square) { square = {}; });
  }
}

void fuse_head(Ops& list, int most_classes) {
  IndexedOps ops(list);
  for (size_t i = 0; i + 2 < ops.size(); i = ops.after(i)) {
    const auto* forward = std::get_if<Linear>(&ops[i]);
    const auto* loss = std::get_if<Loss>(&ops[i + 1]);
    const auto* backward = std::get_if<LinearBackward>(&ops[i + 2]);
    if (forward == nullptr || loss == nullptr || backward == nullptr || !backward->dbias ||
        forward->y.cols() > most_classes || !is_link(ops, forward->y, loss->logits) ||
        !is_link(ops, loss->dlogits, backward->dy)) {
      continue;
    }
    ops.replace(i, Head{*forward, *loss, *backward});
    ops.erase(i + 1);
    ops.erase(i + 2);
  }
}

void fuse_classifier(Ops& list) {
  IndexedOps ops(list);
  join_pairs<Gather, Head>(ops, [&](const Gather& gather, const Head& head, size_t rest) {
    return only_if(is_same(gather.x, head.forward.x) && is_same(gather.labels, head.loss.labels) &&
                       mentions(ops, gather.x, rest) == 0,
                   Classifier{gather, head});
  });
}

bool fuse_sgd(Ops& ops) {
  IndexedOps indexed(ops);
  int others = 0;
  for_each_argument<Gradient>(ops, [&](const Gradient&) { ++others; });
  for_each_argument<LinearBackward>(ops, [&](const LinearBackward& layer) {
    if (mentions(indexed, layer.weight) == 2 && mentions(indexed, layer.bias) == 2) others -= 2;
  });
  if (others != 0) return false;
  for_each_argument<LinearBackward>(ops, [](LinearBackward& layer) {
    layer.dweight = {layer.weight, /*accumulate=*/true};
    layer.dbias = {layer.bias, /*accumulate=*/true};
    layer.fused_sgd = true;
  });
  return true;
}

}  // namespace ddp

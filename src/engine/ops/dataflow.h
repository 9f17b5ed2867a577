#pragma once

#include <map>
#include <optional>
#include <set>

#include "engine/ops/op_list.h"

namespace ddp {

// A list that is being fused, with the producers and consumers of each tensor. No question takes a
// pass over the list, so a deep model starts in linear time. An operation keeps its index.
class Dataflow {
 public:
  explicit Dataflow(OpList& list);
  Dataflow(const Dataflow&) = delete;
  Dataflow& operator=(const Dataflow&) = delete;
  ~Dataflow();  // closes the gaps that fused operations have left

  // A copy of the operation at that index, if there is one and it is of that type.
  template <class Own>
  std::optional<Own> get_if(std::optional<size_t> index) const {
    const Own* op = index && !is_gone_[*index] ? ops_[*index].template get_if<Own>() : nullptr;
    return op != nullptr ? std::optional(*op) : std::nullopt;
  }

  // Calls visit(a copy of the operation, its index) for each of that type.
  template <class Own, class Visit>
  void for_each(const Visit& visit) {
    for (size_t i = 0; i < ops_.size(); ++i) {
      if (const std::optional<Own> op = get_if<Own>(i)) visit(*op, i);
    }
  }

  // The last operation before `reader` that writes the tensor.
  std::optional<size_t> producer(const Tensor& tensor, size_t reader) const;

  // The same, if nothing else reads what it writes there.
  std::optional<size_t> private_producer(const Tensor& tensor, size_t reader) const {
    return readers(tensor).size() == 1 && !Storage::of(tensor).is_output ? producer(tensor, reader)
                                                                         : std::nullopt;
  }

  // An operation is there once for each of its arguments that reads or updates the tensor.
  const std::multiset<size_t>& readers(const Tensor& tensor) const {
    return users_.at(tensor.data).readers;
  }

  const std::multiset<size_t>& writers(const Tensor& tensor) const {
    return users_.at(tensor.data).writers;
  }

  // Whether the operation could run at that index instead, with the same results.
  bool can_move(size_t index, size_t to);

  // Puts `fused` in the place of two operations, if one can move to the other. Returns whether so.
  bool fuse(size_t first, size_t second, const Op& fused);

  // Has every operation take `replacement` for the tensor.
  void substitute(const Tensor& tensor, const Tensor& replacement);

  Op& operator[](size_t index) { return ops_[index]; }
  void replace(size_t index, const Op& op);
  void erase(size_t index);

 private:
  struct Users {
    std::multiset<size_t> readers, writers;
  };

  void enter(size_t index);
  void leave(size_t index);

  Ops& ops_;
  std::vector<bool> is_gone_;
  std::map<void*, Users> users_;
  // These see the parameters as whole arrays, and not as the tensors that the layers know.
  std::multiset<size_t> barriers_;
};

}  // namespace ddp

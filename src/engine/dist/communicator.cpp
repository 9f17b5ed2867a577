#include "engine/dist/communicator.h"

#include "engine/dist/world.h"

namespace ddp {
namespace {

class MpiCommunicator final : public Communicator {
 public:
  explicit MpiCommunicator(World& world) : world_(world) {}
  std::string name() const override { return "MPI"; }
  void start_all_reduce(float* gradients, size_t count) override {
    traced([&] { world_.all_reduce(std::span(gradients, count)); }, &Timeline::now);
  }

  void exchange(const PeerPieces& sent, const PeerPieces& received) override {
    traced([&] { world_.exchange(sent, received); }, &Timeline::now, "exchange");
  }

  // Only for two ranks, which thus get the same bits on two nodes as in shared memory. With more,
  // rounding would change weights that were equal on all ranks.
  std::function<void()> prepare_average(std::shared_ptr<float>& weights, size_t count,
                                        float* loss) override {
    if (world_.size() != 2) return nullptr;
    return [this, values = weights.get(), count, loss] {
      values[count] = *loss;
      start_all_reduce(values, count + 1);
      *loss = values[count];
      for (float& value : std::span(values, count)) value /= 2;
    };
  }

 private:
  World& world_;
};

}  // namespace

std::unique_ptr<Communicator> make_mpi_communicator(World& world) {
  return std::make_unique<MpiCommunicator>(world);
}

}  // namespace ddp

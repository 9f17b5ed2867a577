#include "dist/communicator.h"

#include "dist/world.h"

namespace ddp {
namespace {

class MpiCommunicator final : public Communicator {
 public:
  explicit MpiCommunicator(World& world) : world_(world) {}
  std::string name() const override { return "MPI"; }
  void start_sum(float* gradients, size_t count) override {
    traced([&] { world_.sum(std::span(gradients, count)); }, &Timeline::now);
  }

 private:
  World& world_;
};

}  // namespace

std::unique_ptr<Communicator> make_mpi_communicator(World& world) {
  return std::make_unique<MpiCommunicator>(world);
}

}  // namespace ddp

#pragma once

#include <memory>
#include <span>

#include "dist/world.h"

namespace ddp {

// Sums gradients, which lie in backend memory, over the ranks. All end with the same bits.
class Communicator {
 public:
  virtual ~Communicator() = default;
  virtual std::string name() const = 0;
  virtual void sum(std::span<float> gradients) = 0;
};

// One plain MPI all-reduce.
std::unique_ptr<Communicator> make_mpi_communicator(World& world);

// Through shared memory where all ranks are on one node, and else the plain one.
std::unique_ptr<Communicator> make_fast_communicator(World& world);

}  // namespace ddp

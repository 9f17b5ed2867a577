#pragma once

#include "support/program.h"

namespace ddp {

// Runs ddp_mnist_emulated on a machine with three GPUs, none of them given to the job by name.
// emulator/machine.h lists the variables that change the machine.
template <class Base>
class OnEmulator : public Base {
 protected:
  OnEmulator() { set_machine({}); }

  void set_machine(const Words& variables) {
    this->program_ = Words{"env", "-u", "CUDA_VISIBLE_DEVICES", "DDP_EMULATOR_GPUS=3",
                           "DDP_EMULATOR_TRACE=trace"} +
                     variables + Words{DDP_EMULATED_PROGRAM};
  }

  // The calls of the latest process that used this GPU, one a line.
  std::string trace(int gpu) const {
    return read_file(this->folder_ / fmt::format("trace{}", gpu));
  }
};

// A hang is to fail its test soon.
inline const Words kOnCuda{"--device", "cuda", "--timeout", "60"};

}  // namespace ddp

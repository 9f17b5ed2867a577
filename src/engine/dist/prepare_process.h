#pragma once

namespace ddp {

// To be called early in main(). A program that calls it has the stop signals blocked from its very
// start, before any library is initialised.
void prepare_process();

}  // namespace ddp

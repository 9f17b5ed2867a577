// libFuzzer's way into the parser that PARSER names. scripts/fuzz builds and runs it.
#include "engine/core/error.h"
#include "engine/core/files.h"
#include "fuzz/parsers.h"

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  if (std::getenv("PARSER") != nullptr) return 0;
  for (const auto& [name, parser] : ddp::parsers()) {
    ddp::fs::create_directory(name);
    for (int i = 0; const std::string& input : parser.valid_inputs) {
      ddp::write_file(fmt::format("{}/valid-{}", name, i++), input);
    }
    fmt::print("{}\n", name);
  }
  std::exit(0);
}

extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t size) {
  static const ddp::Parser parser = ddp::parsers().at(std::getenv("PARSER"));
  try {
    parser.parse({bytes, size});
  } catch (const ddp::Error& error) {
    if (error.status != ddp::Status::bad_input) throw;
  }
  return 0;
}

// Runs the scripts that compare the program with timm and transformers.
#pragma once

#include "support/program.h"
#include "system/python.h"

namespace ddp {

inline bool has_timm() { return python_has({"timm", "skimage", "scipy"}); }
inline constexpr const char* kNeedsTimm = "needs a PYTHON with timm and scikit-image";

// Kept from run to run, so that each model is fetched once.
inline const std::string kHubHome = "HF_HOME=" DDP_TESTS_DIR "/../.deps/huggingface";

// Absent from a build without the CUDA toolkit.
inline const fs::path kEmulatedProgram = fs::path(DDP_PROGRAM).parent_path() / "ddp_mnist_emulated";

// Runs those functions of a script. They start the program themselves, and print what they measure.
inline Outcome run_timm_script(const std::string& script, const std::string& functions,
                               const fs::path& folder,
                               const Words& variables = {"HF_HUB_OFFLINE=1"}) {
  const Words paths{kHubHome, "DDP_PROGRAM=" DDP_PROGRAM, "MPIEXEC=" DDP_MPIEXEC};
  const Words command{std::getenv("PYTHON"), DDP_TESTS_DIR "/system/" + script};
  return Process(paths + variables + command + words(functions), folder).wait();
}

// The one step that has this process's own proxy, and so the network. False if there is no hub.
inline bool fetch_from_hub(const std::string& functions, const fs::path& folder) {
  Words own_proxy;
  for (const std::string name : {"http_proxy", "https_proxy", "no_proxy"}) {
    const char* value = std::getenv(name.c_str());
    own_proxy.push_back(name + "=" + (value != nullptr ? value : ""));
  }
  const Outcome outcome = run_timm_script("fine_tuning_hub.py", functions, folder, own_proxy);
  if (outcome.status == 77) return false;
  EXPECT_EQ(outcome.status, 0) << outcome;
  return true;
}

class AgainstTimm : public ProgramTest {
 protected:
  void SetUp() override {
    if (!has_timm()) GTEST_SKIP() << kNeedsTimm;
  }

  void expect_passes(const std::string& script, const std::string& functions) const {
    const Outcome outcome = run_timm_script(script, functions, folder_.path());
    EXPECT_EQ(outcome.status, 0) << outcome;
    fmt::print("{}", outcome.out);
  }
};

}  // namespace ddp

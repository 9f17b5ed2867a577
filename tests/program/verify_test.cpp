// --verify-every, with ranks that really go wrong.
#include <fcntl.h>

#include <csignal>

#include "engine/core/descriptor.h"
#include "engine/launch/host.h"
#include "support/same_bits.h"

namespace ddp {
namespace {

using testing::HasSubstr;

// Changes the lowest bit of each copy of that float in a running process, and counts them.
int flip_bit_of(float wanted, pid_t process) {
  const Descriptor memory(open(fmt::format("/proc/{}/mem", process).c_str(), O_RDWR));
  std::istringstream maps(read_proc(fmt::format("{}/maps", process)));
  int flipped = 0;
  for (std::string line; std::getline(maps, line);) {
    if (line.find(" rw-p ") == std::string::npos) continue;
    const auto begin = std::stol(line.substr(0, line.find('-')).substr(0, 15), nullptr, 16);
    std::vector<float> values((std::stol(line.substr(line.find('-') + 1), nullptr, 16) - begin) /
                              4);
    if (pread(memory.get(), values.data(), 4 * values.size(), begin) < 0) continue;
    const uint32_t changed = std::bit_cast<uint32_t>(wanted) ^ 1;
    for (ptrdiff_t i = 0; i < std::ssize(values); ++i)
      flipped +=
          values[i] == wanted && pwrite(memory.get(), &changed, 4, begin + 4 * i) == 4 ? 1 : 0;
  }
  return flipped;
}

class Verify : public PlainSrunTest {
 protected:
  static constexpr float kMarked = 0.123456F;

  // Training leaves the marked weight as it is, since its unit is never on.
  std::vector<Outcome> flip_in(int victim, int ranks) {
    Tensors start = train("start", words("--model mlp --max-steps 1 --overwrite"));
    start["net.0.bias"].values[0] = -100;
    start["net.0.weight"].values[0] = kMarked;
    write_file(folder_ / "marked.safetensors", encode_safetensors({lazily(start), {}}));
    const auto running =
        start_ranks(std::vector(ranks, words("--model mlp --init marked.safetensors --epochs "
                                             "1000000 --batch_size 4 --verify-every 5 "
                                             "--checkpoint-every 2 --output-dir out --overwrite")));
    running[0]->wait_for_output("Epoch 1,");
    kill(running[victim]->id(), SIGSTOP);
    EXPECT_GT(flip_bit_of(kMarked, running[victim]->id()), 0);
    kill(running[victim]->id(), SIGCONT);
    std::vector<Outcome> outcomes(ranks);
    std::ranges::transform(running, outcomes.begin(), &Process::wait);
    for (const std::string& name : names_in(folder_ / "out")) {
      if (!name.ends_with(".safetensors")) continue;
      EXPECT_EQ(read_tensors(folder_ / "out" / name)["net.0.weight"].values[0], kMarked) << name;
    }
    return outcomes;
  }
};

TEST_F(Verify, AFlippedBitNamesItsRankAndReachesNoFile) {
  for (const int victim : {2, 0}) {
    const std::string error = one_error(flip_in(victim, 3), 1);
    for (const std::string& part :
         Words{fmt::format("At fault is rank {} on host {}, device cpu", victim, host_name()),
               "The last verified step is ", "--exclude=" + host_name(),
               "go on from out/checkpoint-"}) {
      EXPECT_THAT(error, HasSubstr(part));
    }
  }
}

TEST_F(Verify, OfTwoRanksBothAreSuspects) {
  EXPECT_THAT(one_error(flip_in(1, 2), 1),
              testing::ContainsRegex("The suspects are rank 0 on .*; and rank 1 on "));
}

// Its gradients are all-reduced, so the weights stay equal.
TEST_F(Verify, ARankThatComputesWronglyIsNamed) {
  const Words flags =
      words("--reference --epochs 1000 --verify-every 3 --output-dir out --overwrite");
  program_ = Words{"env", "LD_PRELOAD=" DDP_FAULTY_MATH} + program_;
  const Words worn_out = Words{"env", "WORN_OUT=1"} + program_ + flags;
  const Outcome outcome = run(flags + words(": -n 1") + worn_out, mpiexec(2));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(
      outcome.err,
      HasSubstr("the same weights and samples gave different gradients. At fault is rank 2 on"));
  EXPECT_THAT(outcome.err, HasSubstr("The last verified step is "));
  EXPECT_THAT(Process(worn_out, folder_.path()).wait().err,
              HasSubstr("different gradients. At fault is rank 0 on"));
}

TEST_F(Verify, NoHealthyRunIsAccusedOrChanged) {
  for (const auto& [model, recipe] : recipes_of_all_models(folder_.path())) {
    const Words flags = kReproducible + recipe +
                        words(model == "resnet18" ? "--max-steps 2" : "--weight-decay 0.01");
    for (const std::string kind : {"true", "false"}) {
      if (model == "resnet18" && kind == "true") continue;
      const Words plain = flags + Words{"--reproducible=" + kind};
      train(model + kind + "-plain", plain, mpiexec(2));
      train(model + kind, plain + words("--verify-every 1"), mpiexec(2));
      expect_same_bits(folder_ / (model + kind), folder_ / (model + kind + "-plain"));
    }
  }
}

TEST_F(Verify, NeitherOtherThreadsNorADivergenceAccuseARank) {
  const Words flags =
      words("--model cnn --image-size 28 --epochs 1 --verify-every 1 --output-dir out --threads");
  const std::vector<Outcome> ranks =
      run_ranks({flags + Words{"1"}, flags + Words{"1"}, flags + Words{"3"}});
  EXPECT_EQ(ranks[0].status, 0) << ranks[0];
  EXPECT_THAT(ranks[0].err, HasSubstr("no other rank has rank 2's build, device and threads"));
  EXPECT_THAT(run(words("--model mlp --lr 1e30 --verify-every 1"), mpiexec(3)).err,
              HasSubstr("became NaN or infinite"));
}

}  // namespace
}  // namespace ddp

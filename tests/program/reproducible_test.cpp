// --reproducible, --shard-optimizer and --grad-dtype on CPUs.
#include "engine/core/text.h"
#include "support/same_bits.h"

namespace ddp {
namespace {

using testing::HasSubstr;
using Reproducible = ProgramTest;

// Five and nine ranks outnumber the micro-batches.
TEST_F(Reproducible, EveryModelHasTheSameBitsOnAnyRanks) {
  for (const auto& [model, recipe] : recipes_of_all_models(folder_.path())) {
    train(model, kReproducible + recipe);
    for (const int ranks : model == "resnet18" ? std::vector{3} : std::vector{2, 3, 5, 9}) {
      const std::string name = fmt::format("{}-{}", model, ranks);
      train(name, kReproducible + recipe, mpiexec(ranks));
      expect_same_bits(folder_ / name, folder_ / model);
    }
  }
}

// These are large enough for the threads to share each layer.
TEST_F(Reproducible, EveryModelHasTheSameBitsOnAnyThreads) {
  auto recipes = recipes_of_all_models(folder_.path());
  const std::string wide = "--hidden-size 120 --patch-size 4 --image-size 20";
  for (const auto& [model, larger] :
       std::map<std::string, std::string>{{"linear", "--image-size 200"},
                                          {"mlp", "--image-size 28 --hidden 301,299"},
                                          {"cnn", "--image-size 28"},
                                          {"resnet18", "--image-size 48 --max-steps 1"},
                                          {"vit", wide},
                                          {"binary", wide},
                                          {"bert", "--hidden-size 120 --seq-length 40"}}) {
    for (const std::string threads : {"1", "3"})
      train(model + threads, kReproducible + recipes[model] +
                                 words(fmt::format("{} --threads {}", larger, threads)));
    expect_same_bits(folder_ / (model + "3"), folder_ / (model + "1"));
  }
}

TEST_F(Reproducible, ItLearnsWhatAnOrdinaryRunDoesAndPrintsADigest) {
  const Words flags = kReproducible + recipes_of_all_models(folder_.path())["cnn"];
  const auto digest = [&](const std::string& more, int ranks) {
    const Outcome outcome = run(flags + words(more), mpiexec(ranks));
    EXPECT_EQ(outcome.status, 0) << outcome;
    return word_after(outcome.err, "digest of the weights:");
  };
  const std::string same = digest("--output-dir one", 1);
  EXPECT_THAT(same, testing::MatchesRegex("[0-9a-f]{12}"));
  EXPECT_EQ(digest("--output-dir three", 3), same);
  EXPECT_NE(digest("--output-dir ordinary --reproducible=false", 3), same);
  EXPECT_LE(largest_difference(read_tensors(folder_ / "ordinary/model.safetensors"),
                               read_tensors(folder_ / "one/model.safetensors")),
            1e-6);
}

TEST_F(Reproducible, AResumeOnOtherRanksKeepsTheBitsOrWarns) {
  const Words flags = kReproducible + recipes_of_all_models(folder_.path())["mlp"];
  train("unbroken", flags);
  train("resumed", flags + words("--max-steps 1 --shard-optimizer"), mpiexec(2));
  train("resumed", flags + words("--max-steps 2 --resume auto"), mpiexec(5));
  fs::copy(folder_ / "resumed", folder_ / "changed");
  const Outcome last =
      run(words("--max-steps 4 --log-every 1 --resume auto --output-dir resumed --shard-optimizer"),
          mpiexec(3));
  EXPECT_THAT(last.err, testing::Not(HasSubstr("warning: --reproducible")));
  expect_same_bits(folder_ / "resumed", folder_ / "unbroken");

  const Words go_on = words("--resume auto --output-dir changed");
  EXPECT_THAT(
      run(go_on + words("--max-steps 3 --reference")).err,
      testing::ContainsRegex("the bits may differ.*this has.*plain loops.*of ddp_mnist [0-9]"));
  EXPECT_THAT(run(go_on + words("--max-steps 4 --reference --batch_size 5")).err,
              testing::ContainsRegex("had --batch_size 12 .*this has --batch_size 5"));
}

TEST_F(Reproducible, AStreamedTeacherIsScoredOnItsOwnSamples) {
  const Words flags = kReproducible + recipes_of_all_models(folder_.path())["linear"];
  train("teacher", flags);
  const auto teachers_loss = [&](const std::string& name, int ranks) {
    const Words more{"--teacher-model-file", "teacher/model.safetensors", "--output-dir", name};
    return word_after(run(flags + more, mpiexec(ranks)).err, "; test loss");
  };
  EXPECT_THAT(teachers_loss("two", 2), testing::AllOf(testing::Ne(""), teachers_loss("one", 1)));
  expect_same_bits(folder_ / "two", folder_ / "one");
}

TEST_F(Reproducible, RunsThatAreStoppedAtEveryStepKeepTheBits) {
  const Words flags = kReproducible + recipes_of_all_models(folder_.path())["mlp"];
  train("unbroken", flags);
  for (const std::string flag : {"--shard-optimizer", "--verify-every=100"}) {
    EXPECT_GE(train_stepwise(flag.substr(2, 5), flags + Words{flag}, mpiexec(2)), 3);
    expect_same_bits(folder_ / flag.substr(2, 5), folder_ / "unbroken");
  }
}

using ShardedOptimizer = PlainSrunTest;

// The first model has two chunks. Of the second, some ranks get nothing.
TEST_F(ShardedOptimizer, GivesTheSameModelAndCheckpointsThatResumeEitherWay) {
  const Words sharded{"--shard-optimizer"};
  for (const auto& [model, ranks] :
       {std::pair("--model mlp --hidden 1100,1000 --opt adamw --eps 1e-4 --decay-all=false", 3),
        {"--model linear --momentum 0.9", 7}}) {
    const Words flags = words(model) + words(
                                           "--lr 0.002 --weight-decay 0.1 --clip-grad 0.2 "
                                           "--global-batch-size 40 --batch_size 6 --overwrite");
    const Words four = flags + words("--max-steps 4");
    const Tensors whole = train("whole", four);
    EXPECT_LE(largest_difference(train("sharded", four + sharded, mpiexec(ranks)), whole), 1e-6);
    EXPECT_LE(largest_difference(read_tensors(folder_ / "sharded/checkpoint-4.safetensors"),
                                 read_tensors(folder_ / "whole/checkpoint-4.safetensors")),
              1e-6);
    const auto resumed = [&](const std::string& from) {
      return four + Words{"--resume", from + "/checkpoint-3.safetensors"};
    };
    EXPECT_LE(largest_difference(train("a", resumed("whole") + sharded, mpiexec(2)), whole), 1e-6);
    EXPECT_LE(largest_difference(train("b", resumed("sharded")), whole), 1e-6);
  }
}

TEST_F(ShardedOptimizer, SavesEachOfTwoRanksMemoryAlsoWhileItSaves) {
  const Words flags = words(
      "--device cpu --model mlp --hidden 4096,4096 --opt adam --max-steps 1 --overwrite "
      "--output-dir out");
  const Words sharded = flags + Words{"--shard-optimizer"};
  const std::vector<Outcome> before = run_ranks({flags, flags});
  const std::vector<Outcome> after = run_ranks({sharded, sharded});
  for (const int rank : {0, 1}) {
    ASSERT_EQ(after[rank].status + before[rank].status, 0) << after[rank];
    EXPECT_GE(before[rank].peak_bytes - after[rank].peak_bytes, 50e6);
  }
}

using GradDtype = ProgramTest;

TEST_F(GradDtype, Bf16StaysNearAndTheReplicasStayEqual) {
  const Words flags = words(
      "--model mlp --lr 0.05 --momentum 0.9 --global-batch-size 40 --batch_size 6 --max-steps 4");
  const Tensors exact = train("fp32", flags);
  for (const std::string more : {"--verify-every=1", "--shard-optimizer"}) {
    const double gap = largest_difference(
        train(more.substr(2, 5), flags + Words{"--grad-dtype", "bf16", more}, mpiexec(3)), exact);
    EXPECT_THAT(gap, testing::AllOf(testing::Gt(2e-6), testing::Lt(1e-3))) << more;
  }
  const Words repeatable = flags + kReproducible + words("--grad-dtype bf16");
  EXPECT_EQ(train("three", repeatable, mpiexec(3)), train("one", repeatable));
}

TEST_F(GradDtype, AResumeKeepsItUnlessAnotherIsGiven) {
  const Words flags = words("--model mlp --lr 0.05 --batch_size 6 --grad-dtype bf16 --max-steps");
  const Tensors unbroken = train("unbroken", flags + Words{"4"}, mpiexec(2));
  train("kept", flags + Words{"2"}, mpiexec(2));
  fs::copy(folder_ / "kept", folder_ / "changed");
  const Words go_on = words("--resume auto --max-steps 4");
  EXPECT_EQ(train("kept", go_on, mpiexec(2)), unbroken);
  EXPECT_NE(train("changed", go_on + words("--grad-dtype fp32"), mpiexec(2)), unbroken);
}

TEST_F(GradDtype, FlagsThatCannotGoTogetherAreRefusedWithTheReason) {
  for (const char* flag :
       {"--reproducible", "--verify-every=1", "--shard-optimizer", "--grad-dtype=bf16"})
    EXPECT_THAT(run({flag, "--no-sync"}).err, HasSubstr("--no-sync lets the replicas drift apart"));
  const Outcome outcome = run(words("--shard-optimizer --verify-every 5"));
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, HasSubstr("with --shard-optimizer there is only one"));
}

}  // namespace
}  // namespace ddp

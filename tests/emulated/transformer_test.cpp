// Whole transformers on the emulator: their launches, and their kernels' proofs.
#include "emulated/training_test.h"
#include "support/toy_text.h"

namespace ddp {
namespace {

using testing::HasSubstr;
using testing::Not;

class Transformers : public Training {
 protected:
  Transformers() {
    std::string vocabulary = toy_vocabulary();
    for (int i = 0; i < 300; ++i) vocabulary += fmt::format("[unused{}]\n", i);
    write_file(folder_ / "vocab.txt", vocabulary);
    write_file(folder_ / "text.txt", toy_text(100));
  }

  const std::string layers_ =
      " --num-layers 2 --hidden-size 64 --num-attention-heads 2 --batch_size 2";
  const Words vit_ = words("--model vit --patch-size 4 --drop-path 0.1" + layers_);
  const Words bert_ = words(
      "--model bert --vocab-file vocab.txt --data-path text.txt --split 4,1 --seq-length 16 "
      "--eval-iters 1" +
      layers_);
};

TEST_F(Transformers, AFurtherLayerTakesFewLaunches) {
  for (const auto& [model, most] : {std::pair(vit_, 28),
                                    {bert_, 28},
                                    {bert_ + words("--model megatron-bert"), 28},
                                    {vit_ + words("--model-type extra-res"), 70}}) {
    const Words flags = model + words("--precision bf16 --num-layers");
    const int launches =
        graph_of(flags + Words{"3"}, 1).first - graph_of(flags + Words{"2"}, 1).first;
    EXPECT_THAT(launches, testing::AllOf(testing::Gt(0), testing::Le(most)))
        << fmt::format("{}", model);
  }
}

// The micro-batches have 960 rows with padding, and about 512 without.
TEST_F(Transformers, PackedStepsHaveAGraphForEachCountOfRows) {
  write_file(folder_ / "text.txt", toy_text(400));
  const Words flags =
      bert_ +
      words(
          "--num-layers 1 --hidden-size 8 --seq-length 48 --batch_size 20 --global-batch-size 79 "
          "--short-seq-prob 0.5 --optimizer sgd --lr 0.05 --max-steps 6");
  expect_cpu_results(flags, {{2, {}}});
  EXPECT_EQ(occurrences(trace(0), "graph"), 2);
  EXPECT_EQ(occurrences(trace(0), "replay"), 4);
}

TEST_F(Transformers, InFp32TheLaunchesDoNotGrowWithTheHeads) {
  EXPECT_EQ(graph_of(vit_ + words("--num-attention-heads 8"), 1), graph_of(vit_, 1));
}

TEST_F(Transformers, MatchTheCpuWithAccumulationFrozenLayersAndShards) {
  const Words steps = words(
      "--optimizer sgd --lr 0.05 --momentum 0.9 --clip-grad 0.5 --max-steps 2 --global-batch-size "
      "7");
  expect_cpu_results(vit_ + steps + words("--model-ema"), {{1, {}}, {2, {"--bucket-mb", "0"}}});
  expect_cpu_results(bert_ + steps + words("--freeze bert.encoder.layer.1.attention.self.key"),
                     {{2, {"--shard-optimizer"}}});
}

TEST_F(Transformers, InBf16ShardsAndResumesKeepTheBits) {
  const Words flags =
      bert_ + kOnCuda + words("--precision bf16 --lr 0.01 --clip-grad 0 --train-iters 3");
  const Tensors whole = train("whole", flags, mpiexec(2));
  EXPECT_EQ(train("sharded", flags + words("--shard-optimizer"), mpiexec(2)), whole);
  train("resumed", flags + words("--max-steps 1"), mpiexec(2));
  EXPECT_EQ(train("resumed", flags + words("--resume auto"), mpiexec(2)), whole);
}

TEST_F(Transformers, KernelsThatAreWrongOnOneRankAreGivenUpByAll) {
  const Words flags =
      bert_ + kOnCuda +
      words("--precision bf16 --optimizer sgd --lr 0.1 --max-steps 1 --verify-every 1");
  const Outcome sound = run(flags + words("--output-dir sound"), mpiexec(2));
  EXPECT_THAT(sound.err, Not(HasSubstr("proof")));
  set_machine({"sh", "-c",
               R"([ ${PMI_RANK:-$PMIX_RANK} = 0 ] || export DDP_EMULATOR_DEFECT=wrong-tuned-kernels
                  exec "$0" "$@")"});
  const Outcome outcome = run(flags + words("--output-dir run"), mpiexec(2));
  ASSERT_EQ(outcome.status, 0) << outcome;
  for (const std::string kernel :
       {"Chain", "FusedAttention", "CrossEntropy", "Embedding", "Update", "cuBLASLt"}) {
    const std::string warning =
        "warning: the " + kernel +
        " kernel failed its proof on rank 1, so all ranks take its plain form";
    EXPECT_EQ(occurrences(outcome.err, warning), 1) << outcome;
  }
  EXPECT_LE(largest_difference(read_tensors(folder_ / "run/model.safetensors"),
                               read_tensors(folder_ / "sound/model.safetensors")),
            1e-3);
}

TEST_F(Transformers, TheStudentsKernelsPassTheirProofs) {
  const Outcome outcome =
      run(vit_ + kOnCuda + words("--model-type extra-res --precision bf16 --max-steps 1"));
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.err, Not(HasSubstr("proof")));
}

TEST_F(Transformers, ProductsThatCublasLtDoesNotOfferGoToCublas) {
  set_machine({"DDP_EMULATOR_DEFECT=no-matmul-algorithms"});
  expect_cpu_results(vit_ + words("--lr 0.05 --max-steps 2"), {{1, {}}});
  EXPECT_THAT(trace(0), Not(HasSubstr("bias epilogue")));
}

// The emulator's second algorithm is far faster than its first, and gives other bits.
TEST_F(Transformers, TimingTheProductsChangesNoBit) {
  const Words flags =
      kOnCuda + words("--model mlp --hidden 512,512 --dropout 0.1 --batch_size 64 --max-steps 1");
  const Tensors untimed = train("untimed", flags + words("--reproducible"));
  const int products = occurrences(trace(0), "launch");
  EXPECT_LE(largest_difference(train("timed", flags), untimed), 1e-7);
  EXPECT_GT(occurrences(trace(0), "launch"), products);
}

}  // namespace
}  // namespace ddp

// BERT against the transformers that PYTHON has, and jobs/bert.sbatch on a real SLURM.
#include "app/models/models.h"
#include "app/tasks/masked_language.h"
#include "support/toy_text.h"
#include "system/against_timm.h"
#include "system/cluster.h"

namespace ddp {
namespace {

using testing::HasSubstr;

class BertAgainstTransformers : public AgainstTimm {
  void SetUp() override {
    if (!python_has({"transformers", "skimage"}))
      GTEST_SKIP() << "needs a PYTHON with transformers and scikit-image";
  }
};

TEST_F(BertAgainstTransformers, FirstWeightsFilesAndThreeStepsAgreeOnTheCpu) {
  expect_passes("bert.py", "first_weights other_files steps_on_the_cpu");
}

TEST_F(BertAgainstTransformers, ThreeStepsAgreeOnTheEmulatorAndBf16StaysNear) {
  if (!fs::exists(kEmulatedProgram)) GTEST_SKIP() << "needs the emulator";
  expect_passes("bert.py", "steps_on_the_emulator");
}

TEST_F(BertAgainstTransformers, ThePretrainedModelAndItsTokenizerAgree) {
  if (!fetch_from_hub("fetch_bert", folder_.path()))
    GTEST_SKIP()
        << "THE HUB CANNOT BE REACHED, so neither WordPiece nor a pretrained BERT is tested";
  expect_passes("bert.py", "tokenizer pretrained");
}

TEST(MegatronsBertLarge, HasAsManyParameters) {
  const ModelDescription large{.model = "megatron-bert",
                               .num_layers = 24,
                               .hidden_size = 1024,
                               .num_attention_heads = 16,
                               .vocab_size = 30'592};
  const MaskedLanguage task(with_berts_sizes(large), {});
  EXPECT_EQ(ModelSummary(task.as_forward()).arrays.layout.parameter_count(), 336'297'858);
}

using BertJob = ClusterTest;

// The Pyxis variant runs with its container's options taken out, which is all that can be tried.
TEST_F(BertJob, LearnsOnTwoNodesAndResumesOnOtherRanks) {
  write_file(folder_ / "vocab.txt", toy_vocabulary());
  write_file(folder_ / "text.txt", toy_text(200));
  const Words small = words(
      "--device cpu --num-layers 1 --hidden-size 16 --num-attention-heads 2 --seq-length 24 "
      "--global-batch-size 8 "
      "--lr 1e-2 --lr-decay-iters 1000 --eval-interval 50 --eval-iters 2");
  const auto job = start(R"sh(
      export DATA=corpus_text_sentence VOCAB=../vocab.txt
      ./ddp_mnist tokenize --input ../text.txt --vocab-file $VOCAB --output-prefix corpus
      job=$(sbatch --parsable --gpus-per-node=2 --ntasks-per-node=2 --cpus-per-task=1 jobs/bert.sbatch "$@" --train-iters 999999)
      until grep -qs '^Step 100,' slurm-$job.out; do [ $SECONDS -lt 200 ]; sleep 0.1; done
      scancel --signal=USR2 $job
      while [ "$(squeue --noheader)" ]; do [ $SECONDS -lt 250 ]; sleep 0.2; done
      cat slurm-$job.out
      sed -E 's/--container-[a-z]+=[^ ]+//g' jobs/bert-pyxis.sbatch >bare.sbatch
      PATH=$PWD:$PATH sbatch_and_wait --nodes=1 --gpus-per-node=3 --ntasks-per-node=3 --cpus-per-task=1 bare.sbatch "$@" \
        --train-iters $((50 * ($(wc -l <runs/bert/metrics.jsonl) + 2))))sh",
                         small);
  const Outcome outcome = job->wait();
  ASSERT_EQ(outcome.status, 0) << outcome;
  for (const char* part : {"1 of 4: host node1", "3 of 4: host node2", "stopped by SIGUSR2",
                           "rank 2 of 3:", "resuming from runs/bert/checkpoint-",
                           "the checkpoint's global batch of 8 is kept"}) {
    EXPECT_THAT(outcome.out, HasSubstr(part));
  }
  const auto lines = metrics("0/runs/bert");
  for (size_t i = 0; i < lines.size(); ++i) EXPECT_EQ(lines[i]["step"], 50 * (i + 1));
  EXPECT_LT(lines.back()["lm_loss"], 0.85 * lines[0]["lm_loss"].get<double>());
}

}  // namespace
}  // namespace ddp

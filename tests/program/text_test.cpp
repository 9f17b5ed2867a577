// BERT through the executable, on a toy corpus.
#include "support/program.h"
#include "support/toy_text.h"

namespace ddp {
namespace {

using testing::HasSubstr;

class TextRuns : public ProgramTest {
 protected:
  TextRuns() {
    write_file(folder_ / "vocab.txt", toy_vocabulary());
    write_file(folder_ / "text.txt", toy_text(60));
  }

  static Words bert(const std::string& more) {
    return words(
        "--device cpu --model bert --num-layers 1 --hidden-size 16 --num-attention-heads 2 "
        "--seq-length 24 "
        "--vocab-file vocab.txt --data-path text.txt --split 8,1,1 --eval-iters 1 --batch_size 4 " +
        more);
  }

  std::string refused(const Words& flags) const {
    const Outcome outcome = run(flags);
    EXPECT_EQ(outcome.status, 2) << outcome;
    return outcome.err;
  }
};

// Twelve steps of 11 are more than a pass. With 2 samples a step, a rank gets none.
TEST_F(TextRuns, AnyRanksAndAResumeGiveTheSameBatchesAndModel) {
  for (const std::string batch : {"11", "2"}) {
    const Words flags = bert(
        "--optimizer sgd --lr 0.1 --train-iters 12 --eval-interval 5 --log-interval 2 "
        "--dump-batches 12 --global-batch-size " +
        batch);
    const Tensors alone = train("alone" + batch, flags);
    EXPECT_LE(
        largest_difference(
            train("three" + batch, flags + words("--num-workers 3 --eval-interval 7"), mpiexec(3)),
            alone),
        2e-6);
    for (const char* name : {"/batch-0.safetensors", "/batch-11.safetensors"})
      EXPECT_TRUE(read_file(folder_ / ("three" + batch + name)) ==
                  read_file(folder_ / ("alone" + batch + name)));
    for (const char* field : {"test_lm_loss", "test_sop_loss", "test_accuracy"})
      EXPECT_NEAR(metrics("three" + batch).back()[field], metrics("alone" + batch).back()[field],
                  1e-5)
          << field;
    if (batch == "2") continue;
    EXPECT_GE(train_stepwise("resumed", flags, {}), 11);
    expect_same_run("resumed", "alone11");
  }
}

TEST_F(TextRuns, RawTextAndItsTokensAndTheRecipeGiveOneRun) {
  const Outcome written =
      run(words("tokenize --input text.txt --vocab-file vocab.txt --output-prefix tokens/toy"));
  ASSERT_EQ(written.status, 0) << written;
  EXPECT_THAT(written.err, HasSubstr("--data-path tokens/toy_text_sentence"));
  const Tensors raw = train("raw", bert("--train-iters 3"));
  for (const std::string path :
       {"tokens/toy_text_sentence", "tokens/toy_text_sentence.idx", "tokens"})
    EXPECT_EQ(train("tokenized", bert("--train-iters 3 --overwrite --data-path " + path)), raw)
        << path;
  EXPECT_EQ(train("repeated", words("--config raw/recipe.toml")), raw);
}

TEST_F(TextRuns, TheRecipeOfAResumedRunStillNamesItsVocabulary) {
  train("run", bert("--train-iters 1 --schedule constant"));
  const Tensors resumed =
      train("run", words("--resume auto --train-iters 3 --data-path text.txt --device cpu"));
  EXPECT_EQ(train("repeated", words("--config run/recipe.toml")), resumed);
}

TEST_F(TextRuns, ItLearnsAndThenFillsInMasks) {
  const Outcome outcome =
      run(bert("--train-iters 300 --eval-interval 100 --log-interval 150 --lr 1e-2 --batch_size 8 "
               "--save out"));
  ASSERT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.out,
              testing::ContainsRegex(
                  "^Step 100, Loss: .*, lm_loss: .*, sop_loss: .*On the test part, Loss: "));
  EXPECT_THAT(outcome.err, HasSubstr("step 150 of 300, loss: "));
  const auto lines = metrics("out");
  ASSERT_EQ(lines.size(), 3);
  EXPECT_LT(lines[2]["lm_loss"], 0.85 * lines[0]["lm_loss"].get<double>());
  EXPECT_GT(lines[2]["epoch"], 10);
  for (const auto& line : {lines[2], metrics("out", "steps.jsonl").at(1)}) {
    EXPECT_NEAR(line["sop_loss"], std::log(2), 0.15);
    EXPECT_NEAR(line["lm_loss"].get<double>() + line["sop_loss"].get<double>(), line["train_loss"],
                1e-6);
  }
  for (const char* title : {"Finished", "Masked-language loss", "Sentence-order loss"})
    EXPECT_THAT(read_file(folder_ / "out/report.html"), HasSubstr(title));

  const Words texts{"w9 w9 [MASK] w9 .", "[MASK] w11 w11 w11 [MASK]"};
  const Outcome filled = run(words("predict --json --checkpoint out/model.safetensors") + texts);
  ASSERT_EQ(filled.status, 0) << filled;
  const auto blanks = nlohmann::json::parse(filled.out);
  ASSERT_EQ(blanks.size(), 3);
  EXPECT_EQ(blanks[2]["mask"], 1);
  EXPECT_EQ(run(words("predict --json --checkpoint out") + texts).out, filled.out);
  EXPECT_THAT(refused(words("predict --checkpoint out w9")), HasSubstr("\"w9\" has no [MASK]"));

  const Outcome tested =
      run(words("eval --json --device cpu --checkpoint out/model.safetensors --data-path text.txt "
                "--split 8,1,1 --eval-iters 1 --batch_size 8"));
  ASSERT_EQ(tested.status, 0) << tested;
  EXPECT_NEAR(nlohmann::json::parse(tested.out)["test_loss"], lines[2]["test_loss"], 1e-6);
}

TEST_F(TextRuns, MegatronsCommandLineRunsAndMeansTheSame) {
  const Words flags = words(
      "--model megatron-bert --num-layers 2 --hidden-size 8 --num-attention-heads 2 "
      "--micro-batch-size 2 "
      "--global-batch-size 4 --seq-length 16 --max-position-embeddings 16 --train-iters 6 --save "
      "out --load out "
      "--data-path text.txt --data-impl mmap --vocab-file vocab.txt --split 949,50,1 --lr 0.0001 "
      "--lr-decay-style linear --min-lr 1.0e-5 --lr-decay-iters 5 --lr-warmup-fraction .4 "
      "--weight-decay 1e-2 "
      "--clip-grad 1.0 --log-interval 1 --save-interval 10000 --eval-interval 1000 --eval-iters 10 "
      "--distributed-backend nccl --DDP-impl local --num-workers 4 --fp16");
  const Outcome first = run(flags + words("--train-iters 3"));
  ASSERT_EQ(first.status, 0) << first;
  for (const char* part :
       {"--fp16: on the CPU, training is in fp32", "the test part has no samples, and is skipped"})
    EXPECT_THAT(first.err, HasSubstr(part));
  EXPECT_THAT(first.err, testing::Not(HasSubstr("warning")));
  EXPECT_THAT(run(flags + words("--save other")).err, HasSubstr("resuming from out/checkpoint-3"));
  EXPECT_THAT(run(flags).err, HasSubstr("resuming from out/checkpoint-3"));
  std::vector<double> rates;
  for (const auto& line : metrics("out", "steps.jsonl")) rates.push_back(line["lr"]);
  EXPECT_THAT(rates,
              testing::Pointwise(testing::DoubleNear(1e-12), {5e-5, 1e-4, 1e-4, 7e-5, 4e-5, 1e-5}));
  const Tensors model = read_tensors(folder_ / "out/model.safetensors");
  EXPECT_EQ(model.at("cls.predictions.bias").shape[0], 128);
  EXPECT_EQ(model, read_tensors(folder_ / "other/model.safetensors"));

  const std::string both =
      refused(flags + words("--tensor-model-parallel-size 2 --pipeline-model-parallel-size 4"));
  EXPECT_THAT(both, testing::AllOf(HasSubstr("tensor parallelism is not"),
                                   HasSubstr("pipeline parallelism is not")));
}

TEST_F(TextRuns, WithoutAValidationPartTheLatestModelIsTheBest) {
  const Words flags = bert("--split 1 --eval-interval 2 --schedule constant --resume auto");
  train("out", flags + words("--train-iters 3"));
  const Tensors latest = train("out", flags + words("--train-iters 4"));
  EXPECT_EQ(read_tensors(folder_ / "out/best.safetensors"), latest);
  ASSERT_EQ(metrics("out").size(), 3);
  EXPECT_TRUE(metrics("out")[0]["test_loss"].is_null());
}

TEST_F(TextRuns, WhatCannotWorkIsRefusedWithItsCause) {
  write_file(folder_ / "unsplit.jsonl", "{\"text\": \"w8 w9. W8.\"}\n{\"text\": \"w8. W9.\"}\n");
  write_file(folder_ / "other.txt", toy_text(61));
  fs::create_directories(folder_ / "theirs");
  write_file(folder_ / "theirs/latest_checkpointed_iteration.txt", "10");
  write_file(folder_ / "theirs/config.json", "{}");
  train("out", bert("--train-iters 1"));
  for (const auto& [flags, message] : std::map<std::string, std::string>{
           {"--data-path unsplit.jsonl",
            "gives no samples: of its 2 documents, 2 have fewer than two sentences"},
           {"--data-path nothing", "there is no nothing, and no nothing.idx"},
           {"--max-position-embeddings 16",
            "--seq-length 24 is more than the model's 16 positions"},
           {"--vocab-size 44", "the vocabulary has 45 tokens, and the model has rows for 44"},
           {"--mixup 1 --val-split 0.1", "does not take --val-split, --mixup"},
           {"--mask-prob 0.04", "masks no token of a sample of --seq-length 24"},
           {"--load out/model.safetensors --save new", "Give a checkpoint's file to --resume"},
           {"--load theirs", "holds a checkpoint of Megatron's"},
           {"--save theirs", "config.json would be replaced"},
           {"--load out --data-path other.txt", "a resume cannot change the data"},
           {"--load out --mask-prob 0.2", "a resume cannot change --mask-prob from 0.15 to 0.2"}}) {
    EXPECT_THAT(refused(bert("--train-iters 2 " + flags)), HasSubstr(message));
  }
  EXPECT_THAT(refused(words("--model bert --data-path text.txt")), HasSubstr("needs a vocabulary"));
  EXPECT_THAT(refused(words("--model mlp --init out/model.safetensors")),
              HasSubstr("is a bert, and not a mlp"));
  train("split", bert("--train-iters 1 --data-path unsplit.jsonl --split-sentences"));
  train("split", words("--resume auto --train-iters 2 --data-path unsplit.jsonl"));

  // An earlier run's config.json goes with it, and one that is put back does not fit.
  const std::string config = read_file(folder_ / "out/config.json");
  train(
      "out",
      words(
          "--model vit --num-layers 1 --hidden-size 12 --patch-size 4 --max-steps 1 --overwrite"));
  EXPECT_THAT(read_file(folder_ / "out/config.json"), HasSubstr("vit_base"));
  write_file(folder_ / "out/config.json", config);
  EXPECT_THAT(refused(words("predict --checkpoint out [MASK]")),
              HasSubstr("it has no tensor bert."));
}

TEST_F(TextRuns, ARunsFolderStandsForItsLatestWeights) {
  train("run", bert("--train-iters 2"));
  const auto scores = [&](const std::string& model) {
    return run(words("eval --data-path text.txt --seq-length 24 --checkpoint " + model)).out;
  };
  EXPECT_THAT(scores("run"),
              testing::AllOf(HasSubstr("Test loss"), scores("run/model.safetensors")));
  const std::string first_end = read_file(folder_ / "run/model.safetensors");
  train("run", bert("--train-iters 9 --resume auto"));
  write_file(folder_ / "run/model.safetensors", first_end);
  EXPECT_EQ(scores("run"), scores("run/checkpoint-9.safetensors"));

  // The tokenizer's config as 0.4.0 wrote it is the run's own, and one that is edited is not.
  const std::string usual = R"({"tokenizer_class": "BertTokenizer", "do_lower_case": true)";
  write_file(folder_ / "run/tokenizer_config.json", usual + "}");
  train("run", bert("--resume auto"));
  write_file(folder_ / "run/tokenizer_config.json", usual + R"(, "model_max_length": 9})");
  EXPECT_THAT(refused(bert("--resume auto --output-dir run")), HasSubstr("would be replaced"));
}

}  // namespace
}  // namespace ddp

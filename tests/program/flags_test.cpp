// A flag has its effect, or draws a warning. What a run derived follows its source.
#include "app/settings/table.h"
#include "support/photos.h"
#include "support/program.h"
#include "support/toy_text.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

class Flags : public ProgramTest {
 protected:
  Flags() {
    write_members(folder_.path(), {{"vocab.txt", toy_vocabulary()}, {"text.txt", toy_text(60)}});
  }

  // A value that the flag takes, and that is not its default.
  static std::string other_value(const Setting& setting) {
    Settings settings;
    for (const std::string& value :
         setting.accepted.choices + words("true false 3 0.25 16 1 0.5,0.75 flip noaug")) {
      try {
        setting.set(settings, value);
        if (!setting.is_default(settings)) return value;
      } catch (const Error&) {
        continue;
      }
    }
    throw failure("no value for {}", setting.flag());
  }

  // Tries every flag of the table, but for those that the job has and those in `skipped`. Each must
  // be refused, be named in a warning, or change what `result` makes of the outcome.
  void expect_none_ignored(const Words& job, const Words& skipped,
                           const std::function<std::string(const Outcome&)>& result) const {
    const std::string usual = result(run(job));
    for (const Setting& setting : all_flags()) {
      const std::string flag = setting.flag();
      if (std::ranges::count(job + skipped + kOfTheMachine, flag) > 0 || setting.is_in(kRanksGroup))
        continue;
      const Outcome outcome = run(job + Words{flag + "=" + other_value(setting)});
      const bool is_named = outcome.err.find(flag + " has no effect") != std::string::npos ||
                            outcome.err.find(flag + " is not needed") != std::string::npos;
      EXPECT_TRUE(outcome.status == 2 || is_named || result(outcome) != usual) << flag << outcome;
    }
  }

  // These say how the work is done, and promise to leave its result alone.
  inline static const Words kOfTheMachine = words(
      "--device --threads --reference --reproducible --fp16 --num-workers --batch-size "
      "--weight-bits --input-bits");
  inline static const Words kBert = words(
      "--model bert --num-layers 1 --hidden-size 8 --num-attention-heads 2 --seq-length 16 "
      "--vocab-file vocab.txt --batch-size 2 --max-steps 2");
};

TEST_F(Flags, NoneIsIgnoredByEvalPredictOrTokenize) {
  train("run", words("--epochs 1"));
  write_members(folder_.path(), {{"a.pgm", "P2 2 2 255 0 50 100 250\n"}});
  const auto printed = [](const Outcome& outcome) { return outcome.out; };
  expect_none_ignored(words("eval --checkpoint run/model.safetensors"),
                      words("--stream --mirror --dataset"), printed);
  expect_none_ignored(words("predict a.pgm --checkpoint run/model.safetensors"),
                      words("--as-is --dataset"), printed);
  expect_none_ignored(
      words("tokenize --data-dir text.txt --vocab-file vocab.txt --output-prefix c --overwrite"),
      words("--tokenizer-type --json-keys --split-sentences"), printed);
}

TEST_F(Flags, NoneIsIgnoredByAResume) {
  train("run", words("--max-steps 1 --lr 0.1"));
  const auto files = [&](const Outcome& /*outcome*/) {
    std::string all = fmt::format("{}", names_in(folder_ / "next"));
    all += read_file(folder_ / "next/model.safetensors");
    fs::remove_all(folder_ / "next");
    return all;
  };
  expect_none_ignored(
      words("--resume run/checkpoint-1.safetensors --max-steps 4 --output-dir next"),
      words("--stream --mirror --overwrite --time-limit --trace --verify-every --grad-dtype "
            "--epochs --patience --dump-batches --print-ops"),
      files);
}

TEST_F(Flags, ThoseOfImagesOrRawTextDrawAWarningOnACorpus) {
  ASSERT_EQ(run(words("tokenize --input text.txt --vocab-file vocab.txt --output-prefix c")).status,
            0);
  const Words idle = words(
      "--mean=0.3 --std=0.2 --stream --crop-pct=0.9 --interpolation=bicubic --class-order=timm "
      "--split-sentences --json-keys=body --scale=0.5,1 --as-is --output-prefix=x");
  const Outcome outcome = run(kBert + words("--data-path c") + idle);
  EXPECT_EQ(outcome.status, 0) << outcome;
  for (const std::string& flag : idle)
    EXPECT_THAT(outcome.err, HasSubstr("warning: " + flag.substr(0, flag.find('=')) + " has no"));
}

TEST_F(Flags, ARecipesDefaultsAndARepeatedCommandStaySilent) {
  train("first", words("--epochs 1"));
  train("bert", kBert + words("--data-path text.txt"));
  const Words again =
      words("--init first/model.safetensors --aa noaug --resume auto --output-dir a");
  for (const Words& flags :
       {words("--config first/recipe.toml"), words("--config bert/recipe.toml"),
        again + words("--epochs 1"), again + words("--epochs 2")}) {
    EXPECT_THAT(run(flags),
                testing::FieldsAre(0, testing::_, Not(HasSubstr("warning")), testing::_));
  }
}

TEST_F(Flags, WhatARunDerivedIsDerivedAgain) {
  const auto recipe_of = [&](const std::string& output, const std::string& flags) {
    train(output, words(flags + " --overwrite"));
    return read_file(folder_ / output / "recipe.toml");
  };
  recipe_of("open", "--epochs 1 --batch_size 8");
  recipe_of("pinned", "--epochs 1 --batch_size 8 --global-batch-size 8");
  recipe_of("again", "--config open/recipe.toml");
  recipe_of("again", "--resume auto --epochs 2");
  for (const std::string from : {"open", "again"}) {
    EXPECT_THAT(recipe_of("run", "--config " + from + "/recipe.toml --batch_size 32"),
                HasSubstr("global-batch-size = 32\n"));
  }
  EXPECT_THAT(run(words("--config pinned/recipe.toml --batch_size 32")).err,
              AllOf(HasSubstr("global batch 8,"), HasSubstr("--batch-size has no effect")));
  EXPECT_THAT(run(words("--config open/recipe.toml --lr 0.1"), mpiexec(2)).err,
              HasSubstr("global batch 8,"));
  const Words old_recipe{"--config", DDP_TESTS_DIR "/version-1/0.4.0/of-folders/recipe.toml"};
  EXPECT_THAT(run(old_recipe + words("--data_dir data --batch_size 32 --classes 5")).err,
              HasSubstr("global batch 32,"));

  write_members(folder_ / "photos", toy_photos("", 20));
  EXPECT_THAT(recipe_of("run", "--config open/recipe.toml --data_dir photos --image-size 4"),
              HasSubstr("classes = 3\n"));
  train("bert", kBert + words("--data-path text.txt"));
  EXPECT_THAT(recipe_of("run", "--config bert/recipe.toml --hidden-size 16"),
              HasSubstr("ffn-hidden-size = 64\n"));

  // A derived value that the user has edited is the user's.
  std::string edited = read_file(folder_ / "open/recipe.toml");
  edited.replace(edited.find("lr = 0.001"), 10, "lr = 0.25");
  write_file(folder_ / "edited.toml", edited);
  EXPECT_THAT(recipe_of("run", "--config edited.toml --seed 1"), HasSubstr("\nlr = 0.25\n"));
}

TEST_F(Flags, MnistIsDownloadedOnlyForAJobThatMeansIt) {
  for (const std::string flags : {"--model resnet18 --classes 1000", "--model vit", "--classes 3",
                                  "--image-size 64", "--augment rrc", "download --stream"}) {
    EXPECT_THAT(one_error({run(words(flags + " --data_dir typo --mirror http://127.0.0.1:1"))}, 2),
                AllOf(HasSubstr("no images in typo"), HasSubstr("--dataset mnist")));
    EXPECT_FALSE(fs::exists(folder_ / "typo"));
  }
  write_members(folder_ / "photos", toy_photos("", 9));
  train("own", words("--data_dir photos --image-size 4"));
  EXPECT_THAT(
      one_error(
          {run(words("--config own/recipe.toml --data_dir typo --mirror http://127.0.0.1:1"))}, 2),
      HasSubstr("no images in typo"));
  for (const std::string flags : {"--model cnn", "--model resnet18 --dataset mnist"}) {
    EXPECT_THAT(one_error({run(words(flags + " --data_dir new --mirror http://127.0.0.1:1"))}, 2),
                HasSubstr("cannot download mnist"));
  }
}

TEST_F(Flags, AFrozenPrefixNeverEndsInsideANumber) {
  const Outcome outcome = run(
      words("--model vit --num-layers 12 --hidden-size 4 --num-attention-heads 1 --patch-size 4 "
            "--max-steps 1 --freeze blocks.1,patch,blocks.2.norm"));
  EXPECT_THAT(outcome.err,
              HasSubstr("frozen: patch_embed, blocks.1, blocks.2.norm1, blocks.2.norm2\n"));
}

TEST_F(Flags, SyntheticDataTakesTheImageSize) {
  EXPECT_THAT(run(words("--dataset synthetic --image-size 2 --max-steps 1")).err,
              HasSubstr("linear with 50 parameters"));
}

TEST_F(Flags, AdviceOnMemoryNamesThoseOfThisJob) {
  const Words limit{"SLURM_MEM_PER_NODE=100"};
  EXPECT_THAT(one_error({run(words("--model resnet50"), limit)}, 2),
              AllOf(HasSubstr("Lower --image-size,"), Not(HasSubstr("--hidden"))));
  EXPECT_THAT(
      one_error({run(words("--model bert --data-path text.txt --vocab-file vocab.txt"), limit)}, 2),
      AllOf(HasSubstr("--seq-length, --hidden-size or --num-layers"), Not(HasSubstr("image"))));
}

}  // namespace
}  // namespace ddp

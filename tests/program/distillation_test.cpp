// A teacher, and the command line of the DeiT job. system/ holds the arithmetic against PyTorch.
#include "support/photos.h"
#include "support/program.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

// BinaryViT's, with a small model and two epochs.
const Words kDeitJob = words(
    "--num-workers=40 --batch-size=4 --epochs=2 --model=small --dropout=0.0 --drop-path=0.0 "
    "--opt=adamw --weight-decay=0.00 --lr=5e-4 --sched=cosine --warmup-epochs=0 --aa=noaug "
    "--color-jitter=0.0 --reprob=0.0 --mixup=0.0 --cutmix=0.0 --data-path=photos "
    "--teacher-model=small --teacher-model-file=teacher.safetensors --model-type=extra-res "
    "--weight-bits=1 --input-bits=1 --att-prob-quantizer-type=bit");

class Distilling : public ProgramTest {
 protected:
  // The teacher's file has bare weights, as the job's has.
  Distilling() {
    write_members(folder_ / "photos", toy_photos("train/", 21));
    write_members(folder_ / "photos", toy_photos("validation/", 6));
    write_members(folder_ / "small", {{"config.json", R"({"model_type": "vit", "image_size": 8,
        "patch_size": 4, "num_hidden_layers": 2, "hidden_size": 8, "num_attention_heads": 2,
        "intermediate_size": 32, "layer_norm_eps": 1e-5})"}});
    write_file(folder_ / "teacher.safetensors", encode_safetensors({lazily(teach("first")), {}}));
  }

  Tensors teach(const std::string& output, const std::string& flags = "") const {
    return train(output, words("--model small --aa noaug --data_dir photos --epochs 1 " + flags));
  }

  std::string refused(const std::string& flags) const {
    return one_error({run(kDeitJob + words(flags))}, 2);
  }
};

TEST_F(Distilling, TheJobsCommandLineRunsAndSaysHowTheRateDiffers) {
  const Outcome outcome = run(kDeitJob + words("--output-dir=run"), mpiexec(2));
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_EQ(occurrences(outcome.err, "teacher: vit with"), 1);
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("multiplies --lr by the global batch / 512"),
                                 HasSubstr("7.813e-06"), Not(HasSubstr("warning"))));
}

TEST_F(Distilling, AResumeGivesTheUninterruptedResult) {
  train("unbroken", kDeitJob, mpiexec(2));
  EXPECT_GE(train_stepwise("run", kDeitJob, mpiexec(2)), 5);
  expect_same_run("run", "unbroken");

  // The checkpoint names its teacher, which is not tested again.
  const Outcome outcome = run(words("--data_dir photos --resume auto --output-dir run --epochs 3"));
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.out, HasSubstr("Epoch 2"));
  EXPECT_THAT(outcome.err, Not(HasSubstr("teacher: ")));
}

TEST_F(Distilling, AResumeKeepsTheSizesThatOnlyTheTeacherTakes) {
  const Words flags = words(
      "--model cnn --image-size 8 --data_dir photos --epochs 2 --teacher-model vit --num-layers 2 "
      "--hidden-size 8 --num-attention-heads 2 --patch-size 4 --mean 0.5 --std 0.5 "
      "--teacher-model-file teacher.safetensors");
  train("unbroken", flags);
  EXPECT_GE(train_stepwise("run", flags, {}), 1);
  expect_same_run("run", "unbroken");

  // Neither a resume nor the recipe needs them again.
  EXPECT_THAT(run(flags + words("--epochs 1 --output-dir half")).err, Not(HasSubstr("no effect")));
  const Tensors resumed = train("half", words("--data_dir photos --resume auto --epochs 2"));
  expect_same_run("half", "unbroken");
  EXPECT_EQ(train("repeated", words("--config half/recipe.toml")), resumed);
}

TEST_F(Distilling, CheckpointsHoldNothingOfTheTeacher) {
  const auto names = [&](const std::string& output, const std::string& flags) {
    train(output, words("--model small --model-type extra-res --aa noaug --data_dir photos "
                        "--opt adamw --max-steps 1 " +
                        flags));
    Words all;
    for (const auto& entry : read_tensors(folder_ / output / "checkpoint-1.safetensors"))
      all.push_back(entry.first);
    return all;
  };
  EXPECT_EQ(names("taught", "--teacher-model-file first/model.safetensors"), names("alone", ""));
}

TEST_F(Distilling, AResumeTakesAMovedTeacherButNoOther) {
  train("run", kDeitJob + words("--max-steps 1"));
  teach("second", "--seed 1");
  const std::string resume = "--resume auto --output-dir run --teacher-model-file ";
  EXPECT_THAT(refused(resume + "second/model.safetensors"), HasSubstr("cannot change the teacher"));
  const Outcome outcome = run(kDeitJob + words(resume + "first/model.safetensors"));
  EXPECT_EQ(outcome.status, 0) << outcome;
}

TEST_F(Distilling, ATeacherWithOtherClassesIsRefused) {
  teach("wider", "--classes 5");
  EXPECT_THAT(refused("--teacher-model-file wider/model.safetensors"),
              HasSubstr("the teacher has 5 classes, and the student 3"));
  for (const char* part : {"photos/train", "photos/validation"})
    fs::rename(folder_ / part / "2", folder_ / part / "cat");
  teach("cats");
  for (const char* part : {"photos/train", "photos/validation"})
    fs::rename(folder_ / part / "cat", folder_ / part / "dog");
  EXPECT_THAT(refused("--teacher-model-file cats/model.safetensors"),
              HasSubstr(R"(its number 2 is "cat", and the data's is "dog")"));
}

TEST_F(Distilling, ValuesThatAreNotOfferedAreRefusedAllAtOnce) {
  EXPECT_THAT(refused("--aa=rand-m9-mstd0.5-inc1 --model-type=extra-res-pyramid --weight-bits=2 "
                      "--att-prob-quantizer-type=bivit --replace-ln-bn"),
              AllOf(HasSubstr("--aa: 'rand-m9-mstd0.5-inc1' is not offered"),
                    HasSubstr("--model-type: 'extra-res-pyramid' is not offered"),
                    HasSubstr("--weight-bits: '2' is not offered"),
                    HasSubstr("--att-prob-quantizer-type: 'bivit' is not offered"),
                    HasSubstr("--replace-ln-bn is no flag")));
}

TEST_F(Distilling, AnImageSizeThatThePatchDoesNotDivideIsRefusedWithTheNearest) {
  EXPECT_THAT(refused("--image-size 10"), HasSubstr("patches of 4. Give --image-size 8 or 12."));
  EXPECT_THAT(one_error({run(words("--model vit --patch-size 3"))}, 2),
              HasSubstr("Give --image-size 3x6 or 6x9."));
}

}  // namespace
}  // namespace ddp

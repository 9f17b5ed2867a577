// No training sample is scored as a test sample, however the data changes.
#include "support/photos.h"
#include "support/program.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

class HeldOut : public ProgramTest {
 protected:
  static constexpr int kPixels = 200;

  // Sample i lights pixel i alone, and its class says nothing of the others'. So a linear model
  // gets right just the samples that it has been trained on, and its weights show which those are.
  static std::string lit(int i, char separator) {
    std::string pixels;
    for (int p = 0; p < kPixels; ++p) pixels += fmt::format("{}{}", separator, p == i ? 255 : 0);
    return pixels;
  }
  static std::string name_of(int i) { return fmt::format("{}/{}.pgm", i % 2 == 0 ? "a" : "b", i); }

  void write_images(const std::string& root, int first, int end) const {
    for (int i = first; i < end; ++i) {
      write_members(folder_ / root,
                    {{name_of(i), fmt::format("P2 {} 1 255{}\n", kPixels, lit(i, ' '))}});
    }
  }

  void write_table(int first, int end) const {
    std::string rows = "label";
    for (int p = 0; p < kPixels; ++p) rows += fmt::format(",pixel{}", p);
    for (int i = first; i < end; ++i) rows += fmt::format("\n{}{}", i % 2, lit(i, ','));
    write_file(folder_ / "train.csv", rows);
  }

  std::set<int> trained_by(const std::string& flags) const {
    const Words common = words("--mean 0 --std 1 --epochs 1 --overwrite " + flags);
    const std::vector<float> before =
        train("run", common + words("--lr 0")).at("net.weight").values;
    const std::vector<float> after = train("run", common + words("--lr 1")).at("net.weight").values;
    std::set<int> trained;
    for (int i = 0; i < kPixels; ++i) {
      if (before[i] != after[i]) trained.insert(i);
    }
    return trained;
  }

  static std::set<int> within(std::set<int> samples, int first, int end) {
    std::erase_if(samples, [&](int i) { return i < first || i >= end; });
    return samples;
  }

  // What 0.4.0 was given for tests/version-1/0.4.0/of-folders.
  void write_old_data() const {
    for (int i = 0; i < 40; ++i) {
      write_members(folder_ / "old", {{fmt::format("{}/{}.pgm", i % 2 == 0 ? "cat" : "dog", i),
                                       fmt::format("P2 2 1 255 {} {}\n", i, i % 2 * 200)}});
    }
    fs::copy(DDP_TESTS_DIR "/version-1/0.4.0/of-folders", folder_ / "stored");
  }
};

TEST_F(HeldOut, AnImageKeepsItsSideWhenOthersComeGoOrChangeTheirClass) {
  write_images("photos", 0, 150);
  const std::set<int> tested_only = trained_by("--data_dir photos");
  const std::set<int> validated_too = trained_by("--data_dir photos --val-split 0.2");
  EXPECT_NEAR(tested_only.size(), 135, 2);
  EXPECT_NEAR(validated_too.size(), 108, 4);

  write_images("photos", 150, 170);
  for (int i = 0; i < 7; ++i) fs::remove(folder_ / "photos" / name_of(i));
  for (int i = 20; i < 60; i += 2)
    fs::rename(folder_ / "photos" / name_of(i), folder_ / fmt::format("photos/b/{}.pgm", i));
  EXPECT_EQ(within(trained_by("--data_dir photos"), 7, 150), within(tested_only, 7, 150));
  EXPECT_EQ(within(trained_by("--data_dir photos --val-split 0.2 --stream"), 7, 150),
            within(validated_too, 7, 150));
}

TEST_F(HeldOut, ARowKeepsItsSide) {
  const std::string flags = "--data_dir train.csv --image-size 1x200 --val-split 0.2";
  write_table(0, 150);
  const std::set<int> before = trained_by(flags);
  EXPECT_NEAR(before.size(), 108, 15);
  write_table(3, 170);
  EXPECT_EQ(within(trained_by(flags), 3, 150), within(before, 3, 150));
}

TEST_F(HeldOut, RanksAgreeThoughOnlyOneIsToldToStream) {
  write_images("photos", 0, 20);
  const Words job = program_ + words("--data_dir photos --epochs 1");
  const Words ranks = Words{DDP_MPIEXEC, "-n", "1"};
  const Outcome outcome =
      Process(ranks + job + words(": -n 1") + job + Words{"--stream"}, folder_.path()).wait();
  EXPECT_EQ(outcome.status, 0) << outcome;
}

TEST_F(HeldOut, LinksToOneFileShareASide) {
  write_images("photos", 0, 100);
  const std::set<int> alone = trained_by("--data_dir photos");
  const auto link_all = [&](const char* prefix, const auto& link) {
    for (int i = 0; i < 100; ++i) {
      const fs::path file = folder_ / "photos" / name_of(i);
      link(file, file.parent_path() / (prefix + file.filename().string()));
    }
  };
  link_all("soft", [](const fs::path& to, const fs::path& name) { fs::create_symlink(to, name); });
  EXPECT_EQ(trained_by("--data_dir photos"), alone);

  link_all("hard",
           [](const fs::path& to, const fs::path& name) { fs::create_hard_link(to, name); });
  const size_t tested = 3 * (100 - trained_by("--data_dir photos").size());
  EXPECT_THAT(run(words("eval --checkpoint run/model.safetensors --data_dir photos")).out,
              HasSubstr(fmt::format(" of {})", tested)));
}

TEST_F(HeldOut, TheNearestSampleIsTestedAndAClassWithoutOneIsNamed) {
  write_images("few", 0, 2);
  const Outcome outcome = run(words("--data_dir few --epochs 1"));
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("1 training and 1 test"),
                                 testing::ContainsRegex("have no test image: [ab]\n")));
}

TEST_F(HeldOut, AModelIsNotTestedOnItsTrainingSetWhenTheTestSetIsGone) {
  write_images("photos/train", 0, 60);
  write_images("photos/test", 60, 70);
  train("run", words("--data_dir photos --epochs 1"));
  fs::remove_all(folder_ / "photos/test");
  for (const std::string use : {"eval --checkpoint", "--init"}) {
    EXPECT_THAT(one_error({run(words(use + " run/model.safetensors --data_dir photos"))}, 2),
                HasSubstr("was trained on samples that would be held out"));
  }
  EXPECT_THAT(run(words("--data_dir photos --teacher-model-file run/model.safetensors")).err,
              AllOf(HasSubstr("output: "), Not(HasSubstr("test accuracy"))));
  fs::rename(folder_ / "photos/train", folder_ / "photos/test");
  EXPECT_THAT(run(words("eval --checkpoint run/model.safetensors --data_dir photos")).err,
              HasSubstr("was trained on test samples"));
  write_images("other", 100, 160);
  EXPECT_EQ(run(words("eval --checkpoint run/model.safetensors --data_dir other")).status, 0);
}

TEST_F(HeldOut, TrainingSamplesThatTheUserPutsAmongTheScoredOnesAreNamed) {
  write_images("photos", 0, 100);
  train("run", words("--data_dir photos --epochs 1 --val-split 0.3"));
  const Words init = words("--init run/model.safetensors --epochs 1 --val-split 0.3 --data_dir");
  EXPECT_THAT(run(init + words("photos")).err, Not(HasSubstr("warning")));
  EXPECT_THAT(run(init + words("photos --seed 1")).err, HasSubstr("trained on validation samples"));

  for (const std::string name : {"a", "b"}) {
    fs::create_directories(folder_ / "moved" / name);
    fs::copy(folder_ / "photos" / name, folder_ / "moved" / name / "2024");
  }
  EXPECT_THAT(run(words("eval --checkpoint run/model.safetensors --data_dir moved")).err,
              HasSubstr("under other names"));

  write_images("linked/train", 0, 4);
  write_images("linked/test", 4, 6);
  fs::create_symlink("../../train/a/0.pgm", folder_ / "linked/test/a/new.pgm");
  EXPECT_THAT(run(words("--data_dir linked")).err,
              HasSubstr("training images: linked/test/a/new.pgm\n"));
}

TEST_F(HeldOut, TheFilesOfAnEarlierReleaseKeepTheirSplitAndTheirFrozenTensors) {
  write_old_data();
  const Tensors expected = read_tensors(folder_ / "stored/model.safetensors");
  const Words resume = words("--data_dir old --resume stored/checkpoint-1.safetensors");
  EXPECT_LE(largest_difference(train("resumed", resume), expected), 1e-6);
  train("repeated", words("--config stored/recipe.toml --data_dir old"));
  for (const char* output : {"resumed", "repeated"}) {
    EXPECT_EQ(metrics(output).back()["test_accuracy"], 0.25);
    EXPECT_NEAR(metrics(output).back()["val_accuracy"], 5.0 / 9, 1e-6);
  }
  EXPECT_THAT(read_file(folder_ / "repeated/recipe.toml"), HasSubstr("hold-out = 'position'"));
}

TEST_F(HeldOut, AModelOfAnEarlierReleaseIsRefusedOnceItsDataHasChanged) {
  write_old_data();
  const Words eval = words("eval --data_dir old --checkpoint stored/model.safetensors");
  EXPECT_THAT(run(eval),
              testing::FieldsAre(0, HasSubstr("(1 of 4)"), Not(HasSubstr("warning")), testing::_));
  fs::copy(folder_ / "old/cat/0.pgm", folder_ / "old/cat/new.pgm");
  EXPECT_THAT(one_error({run(eval)}, 2), HasSubstr("listing has changed"));
  EXPECT_THAT(one_error({run(words("--data_dir old --init stored/model.safetensors"))}, 2),
              HasSubstr("listing has changed"));

  fs::rename(folder_ / "old/cat", folder_ / "old/Cat");
  fs::rename(folder_ / "old/dog", folder_ / "old/Dog");
  EXPECT_THAT(one_error({run(eval)}, 2), HasSubstr("listing has changed"));

  fs::copy(folder_ / "old", folder_ / "new", fs::copy_options::recursive);
  for (const char* name : {"Cat", "Dog"})
    fs::rename(folder_ / "new" / name, folder_ / "new" / fmt::format("wild {}", name));
  train("run", words("--data_dir new --init stored/model.safetensors --epochs 1"));
  EXPECT_THAT(read_file(folder_ / "run/recipe.toml"), HasSubstr("hold-out = 'name'"));

  fs::remove(folder_ / "stored/checkpoint-1.safetensors");
  EXPECT_THAT(run(eval), testing::FieldsAre(0, HasSubstr("Test accuracy"),
                                            HasSubstr("no checkpoint beside it"), testing::_));
}

}  // namespace
}  // namespace ddp

// A saved model meets data with other classes, another order or other channels.
#include "data/image.h"
#include "support/program.h"

namespace ddp {
namespace {

using testing::HasSubstr;
using testing::Not;

class OwnData : public ProgramTest {
 protected:
  // Three images of 4x4 for each class, in which the pixel of that number is lit.
  void write_images(const fs::path& root, const std::map<std::string, int>& classes,
                    int channels = 1) const {
    for (const auto& [name, lit] : classes) {
      std::vector<uint8_t> pixels(16 * channels);
      pixels[lit] = 255;
      fs::create_directories(folder_ / root / name);
      for (const char* file : {"0.png", "1.png", "2.png"})
        write_file(folder_ / root / name / file, png_of({channels, 4, 4, pixels}));
    }
  }

  void write_set(const fs::path& root, const std::map<std::string, int>& classes,
                 int channels = 1) const {
    for (const char* part : {"train", "test"}) write_images(root / part, classes, channels);
  }

  Metadata metadata(const char* file) const {
    return decode_safetensors(read_file(folder_ / file)).metadata;
  }
};

TEST_F(OwnData, InitMatchesClassesByName) {
  write_set("four", {{"airplane", 0}, {"cat", 1}, {"ship", 2}, {"truck", 3}});
  write_set("three", {{"cat", 1}, {"dog", 4}, {"ship", 2}});
  const std::vector<float> old =
      train("old", words("--data_dir four --lr 1")).at("net.weight").values;
  const Words still = words("--data_dir three --lr 0 --epochs 1");
  std::vector<float> expected = train("fresh", still).at("net.weight").values;
  std::copy_n(&old[16], 16, &expected[0]);
  std::copy_n(&old[32], 16, &expected[32]);
  EXPECT_EQ(train("new", still + words("--init old/model.safetensors"), mpiexec(2))
                .at("net.weight")
                .values,
            expected);
  EXPECT_THAT(run(still + words("--init old/model.safetensors")).err,
              HasSubstr("2 kept, 1 new and 2 left out"));
  EXPECT_THAT(
      run(words("predict --checkpoint new/model.safetensors --as-is three/test/ship/0.png")).out,
      HasSubstr("0.png: ship"));
}

TEST_F(OwnData, InitTakesAModelOfNumberedClassesToNamedOrMoreOnes) {
  write_dataset(folder_ / "three", {toy_dataset(9, 4, 4, 3, 1), toy_dataset(9, 4, 4, 3, 2)});
  write_dataset(folder_ / "four", {toy_dataset(40, 4, 4, 4, 1), toy_dataset(9, 4, 4, 4, 2)});
  write_set("named", {{"a", 0}, {"b", 1}});
  train("old", words("--data_dir three"));
  const Words init = words("--init old/model.safetensors --data_dir");
  EXPECT_THAT(run(init + Words{"four"}).err, HasSubstr("3 kept, 1 new and 0 left out"));
  EXPECT_THAT(run(init + Words{"named"}).err, HasSubstr("0 kept, 2 new and 3 left out"));
}

TEST_F(OwnData, AFileWithoutNamesDrawsAWarningWhereOrdersDiffer) {
  std::map<std::string, int> classes;
  for (int c = 0; c < 12; ++c) classes[std::to_string(c)] = c;
  write_set("twelve", classes);
  const Tensors weights = train("run", words("--data_dir twelve --class-order torchvision --lr 1"));
  write_file(folder_ / "foreign", encode_safetensors({lazily(weights), {}}));
  const Words eval = words("eval --data_dir twelve --checkpoint");
  EXPECT_THAT(
      run(eval + Words{"foreign"}),
      testing::FieldsAre(0, HasSubstr("(6 of 36)"), HasSubstr("--class-order"), testing::_));
  for (const char* right : {"foreign --class-order torchvision", "run/model.safetensors"}) {
    EXPECT_THAT(
        run(eval + words(right)),
        testing::FieldsAre(0, HasSubstr("(36 of 36)"), Not(HasSubstr("warning")), testing::_));
  }
}

TEST_F(OwnData, NumbersAreMatchedWithClassesOfThoseNames) {
  write_file(folder_ / "train.csv", "label,a,b,c\n-1,255,0,0\n0,0,255,0\n1,0,0,255\n");
  write_file(folder_ / "test.csv", read_file(folder_ / "train.csv"));
  train("run", words("--data_dir train.csv --lr 1"));
  fs::create_directory(folder_ / "two");
  write_file(folder_ / "two/test.csv", "label,a,b,c\n0,0,255,0\n1,0,0,255\n");
  EXPECT_THAT(run(words("eval --checkpoint run/model.safetensors --data_dir two/test.csv")).out,
              HasSubstr("(2 of 2)"));
}

TEST_F(OwnData, ArchivesBesideClassFoldersAreNoClassesAndAnyNameMayBeOne) {
  write_set("own", {{"cat", 0}, {"dog", 1}});
  ASSERT_EQ(
      Process(words("tar -C own/train -cf own/train/backup.tar cat"), folder_.path()).wait().status,
      0);
  write_file(folder_ / "own/train/a-cut.zip", "");
  EXPECT_THAT(run(words("--data_dir own")).err,
              testing::AllOf(HasSubstr("6 training"), HasSubstr("backup.tar is not used")));
  write_images("flat", {{"valid", 0}, {"not_valid", 1}});
  EXPECT_EQ(run(words("--data_dir flat")).status, 0);
}

TEST_F(OwnData, EvalDownloadsNothingBesideIt) {
  fs::rename(folder_ / "data", folder_ / "idx");
  train("run", words("--data_dir idx --dataset kmnist --epochs 1"));
  write_set("above/flowers", {{"a", 0}, {"b", 1}});
  EXPECT_THAT(
      one_error({run(words("eval --checkpoint run/model.safetensors --data_dir above"))}, 2),
      HasSubstr("holds other files"));
  EXPECT_EQ(names_in(folder_ / "above"), Words{"flowers"});
}

TEST_F(OwnData, ImagesGetTheChannelsOfAFileWithoutADescription) {
  write_set("grey", {{"a", 0}, {"b", 1}});
  write_set("colour", {{"a", 0}, {"b", 1}}, 3);
  for (const std::string model : {"linear", "cnn"}) {
    for (const auto& [made_on, used_on] : {std::pair("grey", "colour"), {"colour", "grey"}}) {
      const Words flags = words("--epochs 1 --lr 0 --overwrite --model " + model + " --data_dir");
      const Tensors weights = train("made", flags + Words{made_on});
      write_file(folder_ / "foreign", encode_safetensors({lazily(weights), {}}));
      EXPECT_EQ(train("used", flags + Words{used_on, "--init", "foreign"}), weights);
    }
  }
}

TEST_F(OwnData, ItsValidationSetIsScoredAndItIsNotRecordedAsMnist) {
  write_set("own", {{"a", 0}, {"b", 1}});
  write_images("own/valid", {{"a", 1}, {"b", 0}});
  train("run", words("--data_dir own --lr 1"), mpiexec(2));
  EXPECT_EQ(metrics("run").back()["test_accuracy"], 1);
  EXPECT_EQ(metrics("run").back()["val_accuracy"], 0);
  EXPECT_THAT(metadata("run/model.safetensors")["description"], HasSubstr(R"("dataset":"own")"));
  EXPECT_THAT(read_file(folder_ / "run/recipe.toml"), Not(HasSubstr("dataset")));
  train("run", words("--config run/recipe.toml --resume auto --epochs 11"));
  EXPECT_EQ(metrics("run").size(), 11);
  fs::remove_all(folder_ / "data");
  EXPECT_THAT(one_error({run(words("--resume auto --output-dir run"))}, 2),
              HasSubstr("your own files"));
}

}  // namespace
}  // namespace ddp

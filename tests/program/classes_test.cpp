// A saved model meets data with other classes, another order or other channels.
#include "app/data/image.h"
#include "support/photos.h"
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

TEST_F(OwnData, AFileWithoutNamesNeedsItsOrderWhereTheKnownOnesDiffer) {
  std::map<std::string, int> twelve;
  for (int c = 0; c < 12; ++c) twelve[std::to_string(c)] = c;
  write_set("torchvision", twelve);
  write_set("timm", {{"Abyssinian", 0}, {"beagle", 1}, {"Bengal", 2}, {"boxer", 3}});
  for (const std::string order : {"torchvision", "timm"}) {
    const Words data{"--data_dir", order};
    const Tensors weights = train("run", data + words("--overwrite --lr 1 --class-order " + order));
    write_file(folder_ / "foreign", encode_safetensors({lazily(weights), {}}));
    const Words eval = data + words("eval --json --checkpoint");
    EXPECT_THAT(one_error({run(eval + Words{"foreign"})}, 2), HasSubstr("Give the --class-order"));
    EXPECT_THAT(
        one_error({run(data + words("--teacher-model linear --teacher-model-file foreign"))}, 2),
        HasSubstr("Give the --class-order"));
    EXPECT_THAT(run(data + words("--init foreign")).err, HasSubstr("give that --class-order"));
    for (const std::string& right :
         Words{"foreign --class-order " + order, "run/model.safetensors"}) {
      EXPECT_THAT(run(eval + words(right)),
                  testing::FieldsAre(0, HasSubstr(R"("test_accuracy":1.0)"),
                                     Not(HasSubstr("warning")), testing::_));
    }
  }
  EXPECT_THAT(metadata("run/model.safetensors")["description"],
              HasSubstr(R"(["Abyssinian","beagle","Bengal","boxer"])"));
}

TEST_F(OwnData, OneMatchServesEvalInitAndTeachers) {
  std::map<std::string, int> numbers;
  std::string rows;
  for (int c = 0; c < 12; ++c) {
    numbers[std::to_string(c)] = c;
    rows += std::to_string(c);
    for (int p = 0; p < 16; ++p) rows += p == c ? ",255" : ",0";
    rows += '\n';
  }
  fs::create_directory(folder_ / "table");
  for (const char* name : {"table/train.csv", "table/test.csv"}) write_file(folder_ / name, rows);
  write_set("numbers", numbers);
  write_set("capitals", {{"Wild_Cat", 0}, {"ant", 1}, {"Bee", 2}, {"caf\u00e9", 3}});
  write_set("plain", {{"wild cat", 0}, {"ant", 1}, {"bee", 2}, {"cafe\u0301", 3}});
  for (const auto& [own, other] :
       {std::pair("table", "numbers --class-order torchvision"), {"capitals", "plain"}}) {
    train("model", words("--lr 1 --epochs 30 --overwrite --data_dir") + words(own));
    const Words data = words("--overwrite --data_dir") + words(other);
    EXPECT_THAT(run(data + words("eval --checkpoint model/model.safetensors")).out,
                HasSubstr("accuracy: 1.0000"));
    train("tuned", data + words("--init model/model.safetensors --lr 0 --epochs 1"));
    train("taught",
          data + words("--teacher-model-file model/model.safetensors --lr 1 --epochs 30"));
    for (const char* output : {"tuned", "taught"})
      EXPECT_EQ(metrics(output).back()["test_accuracy"], 1) << output << " on " << other;
  }
}

TEST_F(OwnData, ABareResnetsInputIsAskedFor) {
  write_set("own", {{"a", 0}, {"b", 1}});
  const Words job = words("--model resnet18 --data_dir own");
  write_file(folder_ / "bare",
             encode_safetensors({lazily(train("run", job + words("--max-steps 1 --lr 0"))), {}}));
  for (const std::string use :
       {"eval --checkpoint bare", "predict own/test/a/0.png --checkpoint bare",
        "--max-steps 1 --teacher-model resnet18 --teacher-model-file bare"}) {
    EXPECT_THAT(one_error({run(job + words(use + " --mean 0.4"))}, 2),
                HasSubstr("Give the --image-size, --std that it was trained with"));
  }
  EXPECT_EQ(run(job + words("eval --checkpoint bare --image-size 4 --mean 0.5 --std 0.5")).status,
            0);
  EXPECT_THAT(run(job + words("--init bare --max-steps 1 --lr 0")).err,
              HasSubstr("takes --image-size 4x4 --mean 0.5 --std 0.5"));
}

TEST_F(OwnData, OnlyFiguresForTheCataloguesSetsAreRedrawn) {
  const auto square = [](int side, int figure) {
    Image image{1, side, side, std::vector<uint8_t>(side * side)};
    for (int y = (side - figure) / 2; y < (side + figure) / 2; ++y)
      std::fill_n(&image.pixels[y * side + (side - figure) / 2], figure, 255);
    return png_of(image);
  };
  for (const std::string part : {"shapes/train/", "shapes/test/"}) {
    write_members(folder_.path(), {{part + "small/1.png", square(28, 6)},
                                   {part + "large/1.png", square(28, 20)},
                                   {part + "large/2.png", square(28, 22)}});
  }
  write_file(folder_ / "big.png", square(112, 24));
  train("run", words("--data_dir shapes --lr 0.01"));
  const Words predict = words("predict --checkpoint run/model.safetensors big.png");
  EXPECT_THAT(run(predict), testing::FieldsAre(0, HasSubstr("big.png: small"),
                                               Not(HasSubstr("redrawn")), testing::_));
  EXPECT_THAT(
      run(predict + words("--dataset mnist")),
      testing::FieldsAre(0, HasSubstr("big.png: large"), HasSubstr("is redrawn"), testing::_));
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

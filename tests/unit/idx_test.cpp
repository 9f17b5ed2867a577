#include "app/data/formats/format.h"

#include <sys/stat.h>

#include "app/data/download.h"
#include "app/data/source.h"
#include "support/scratch.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

class Idx : public testing::Test {
 protected:
  Dataset read(const std::string& images, const std::string& labels) const {
    write_file(folder_ / "images.gz", images);
    write_file(folder_ / "labels", labels);
    return read_idx(File(folder_ / "images.gz"), File(folder_ / "labels"));
  }

  Scratch folder_;
  const std::string images_ = idx_file({2, 2, 3}, "abcdefghijk\xff");
  const std::string labels_ = idx_file({2}, "\x01\xc8");
};

TEST_F(Idx, IsReadByItsContentWhateverItsName) {
  const std::string two_members = gzip(images_.substr(0, 7)) + gzip(images_.substr(7));
  for (const std::string& images :
       {images_, gzip(images_), two_members, gzip(images_) + std::string(99, '\0')}) {
    const Dataset data = read(images, gzip(labels_));
    EXPECT_THAT(std::tie(data.count, data.height, data.width, data.classes),
                testing::FieldsAre(2, 2, 3, 201));
    EXPECT_EQ(std::string(data.pixels.get(), data.pixels.get() + 12), "abcdefghijk\xff");
    EXPECT_THAT(std::vector(data.labels.get(), data.labels.get() + 2), ElementsAre(1, 200));
  }
}

TEST_F(Idx, UnpacksFilesThatPackVeryWell) {
  const Dataset data = read(gzip(idx_file({2, 999, 999}, std::string(1996002, 7))), labels_);
  EXPECT_EQ(data.pixels.get()[data.pixel_count() - 1], 7);
}

TEST_F(Idx, ABadFileIsNamedWithCauseAndFix) {
  std::string flipped = gzip(images_);
  flipped[flipped.size() - 6] ^= 1;
  std::string odd_type = images_;
  odd_type[2] = 0x0a;
  for (const auto& bad : std::map<std::string, std::string>{
           {"", "is empty"},
           {"\n<!DOCTYPE html>", "is a web page"},
           {"label,1x1,1x2\n", "is not an IDX file"},
           {labels_, "does not hold images"},
           {odd_type, "IDX type 0x0a"},
           {flipped, "cut short or damaged"},
           {images_.substr(0, 20), "promises 12 bytes of images, and 4 follow"},
           {images_ + "x", "is too long"},
           {idx_file({0, 2, 3}, ""), "holds no images"},
           {idx_file({1U << 30, 1U << 30, 16}, ""), "is cut short"},
           {idx_file({~0U, 1, 1}, "x"), "a dimension of 4294967295"}}) {
    EXPECT_THAT(refusal([&] { read(bad.first, labels_); }),
                AllOf(HasSubstr("images.gz"), HasSubstr(bad.second), HasSubstr("a valid copy")));
  }
  EXPECT_THAT(refusal([&] { read(images_, idx_file({1}, "x")); }),
              HasSubstr("labels has 1 labels for the 2 images"));
}

TEST_F(Idx, NoShortenedFileIsAccepted) {
  for (const std::string& whole : {images_, gzip(images_)}) {
    for (size_t size = 0; size < whole.size(); ++size) {
      EXPECT_THAT(refusal([&] { read(whole.substr(0, size), labels_); }), HasSubstr("images.gz"));
    }
  }
}

TEST_F(Idx, QmnistsClassIsItsFirstColumn) {
  std::string labels = idx_file({2, 8}, std::string(64, '\0'));
  labels[2] = 0x0c;
  labels[12 + 3] = labels[12 + 32 + 7] = 1;
  EXPECT_THAT(refusal([&] { read(images_, labels); }), HasSubstr("8 numbers for each image"));
  labels[12 + 32 + 3] = 9;
  const Dataset data = read(images_, labels);
  EXPECT_THAT(std::vector(data.labels.get(), data.labels.get() + 2), ElementsAre(1, 9));
}

TEST_F(Idx, APipeIsRefusedAndNotWaitedFor) {
  ASSERT_EQ(mkfifo((folder_ / "pipe").c_str(), 0600), 0);
  EXPECT_THAT(refusal([&] { read_file(folder_ / "pipe"); }), HasSubstr("it is not a file"));
}

class Source : public testing::Test {
 protected:
  DataSource source(const fs::path& data_dir, const std::string& name = "mnist") const {
    return {folder_ / data_dir, name, catalogue().at(name), {}, /*is_chosen=*/name != "mnist"};
  }

  Scratch folder_;
  const Splits data_{toy_dataset(5, 2, 2, 2, 1), toy_dataset(3, 2, 2, 2, 2)};
};

TEST_F(Source, FindsTorchvisionsFolderFromEveryLevel) {
  write_dataset(folder_ / "data/MNIST/raw", data_);
  fs::rename(folder_ / "data/MNIST/raw/t10k-images-idx3-ubyte.gz",
             folder_ / "data/MNIST/raw/t10k-images.idx3-ubyte");
  for (const char* level : {"data", "data/MNIST", "data/MNIST/raw"}) {
    EXPECT_FALSE(source(level).needs_download()) << level;
    EXPECT_EQ(source(level).load().test.count, 3) << level;
  }
}

TEST_F(Source, OneDataSetsFolderNeverServesForAnother) {
  write_dataset(folder_ / "data/mnist", data_);
  write_dataset(folder_ / "data/MNIST/raw", data_);
  EXPECT_THAT(source("data").load().remarks,
              testing::Contains(HasSubstr("data/MNIST/raw holds a data set too")));
  EXPECT_TRUE(source("data", "fashion-mnist").needs_download());
}

TEST_F(Source, CompletesItsOwnDownloadButNeverTheUsersFiles) {
  write_dataset(folder_ / "data/mnist", data_);
  CatalogueEntry same = catalogue().at("mnist");
  for (auto& [name, digest] : same.files) {
    digest = hex_digest(same.digest, read_file(folder_ / "data/mnist" / name));
  }
  fs::remove(folder_ / "data/mnist/t10k-labels-idx1-ubyte.gz");
  EXPECT_TRUE(DataSource(folder_ / "data", "mnist", same).needs_download());
  EXPECT_FALSE(DataSource(folder_ / "data/mnist", "mnist", same).needs_download());
  EXPECT_FALSE(source("data").needs_download());
  EXPECT_FALSE(source("data/mnist").needs_download());
  EXPECT_THAT(refusal([&] { source("data/mnist").load(); }),
              HasSubstr("t10k-labels-idx1-ubyte is missing"));
}

TEST_F(Source, RefusesSplitsOfTwoSizes) {
  write_dataset(folder_ / "data", {data_.train, toy_dataset(3, 1, 4, 2, 2)});
  EXPECT_THAT(refusal([&] { source("data").load(); }), AllOf(HasSubstr("2x2"), HasSubstr("1x4")));
}

}  // namespace
}  // namespace ddp

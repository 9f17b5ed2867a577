// Files that Pillow and NumPy wrote, against what torchvision and NumPy have in them.
#include "app/data/formats/format.h"
#include "app/data/source.h"
#include "system/python.h"

namespace ddp {
namespace {

class Formats : public testing::Test {
 protected:
  void write(const char* what) const {
    run_python({DDP_TESTS_DIR "/system/image_folders.py", what}, folder_.path());
  }

  Splits load(const char* place) const {
    return DataSource(folder_ / place, "mnist", catalogue().at("mnist"),
                      {.class_order = "torchvision"})
        .load();
  }

  static void expect_same(const Dataset& own, const Dataset& theirs) {
    ASSERT_EQ(std::tie(own.count, own.channels, own.height, own.width),
              std::tie(theirs.count, theirs.channels, theirs.height, theirs.width));
    for (int i = 0; i < own.count; ++i) {
      EXPECT_EQ(own.labels.get()[i], theirs.labels.get()[i]) << "image " << i;
      EXPECT_EQ(std::vector<int>(own.image(i), own.image(i + 1)),
                std::vector<int>(theirs.image(i), theirs.image(i + 1)))
          << "image " << i;
    }
  }

  Scratch folder_;
};

TEST_F(Formats, AFolderHasImageFoldersSamplesAndPillowsPixelsAlsoInAnArchive) {
  if (!python_has({"torchvision"})) GTEST_SKIP() << "PYTHON lacks torchvision";
  write("folders");
  const Dataset theirs = load("torchvision.npz").train;
  for (const char* place :
       {"images", "images.zip", "images.tar", "images.tar.gz", "images.tar.xz"}) {
    SCOPED_TRACE(place);
    expect_same(load(place).train, theirs);
  }
}

TEST_F(Formats, NumPysArraysAreReadUnderTheUsualNames) {
  if (!python_has({"numpy", "PIL"})) GTEST_SKIP() << "PYTHON lacks NumPy or Pillow";
  write("arrays");
  const Dataset theirs = read_idx(File(folder_ / "images"), File(folder_ / "labels"));
  for (const char* place : {"keras.npz", "medmnist", "loose"}) {
    SCOPED_TRACE(place);
    expect_same(load(place).train, theirs);
    expect_same(load(place).test, theirs);
  }
  expect_same(load("medmnist").validation, theirs);
  EXPECT_THAT(refusal([&] { load("objects.npz"); }),
              testing::HasSubstr("labels.npy holds no plain numbers"));
}

}  // namespace
}  // namespace ddp

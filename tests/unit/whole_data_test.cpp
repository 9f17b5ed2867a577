// Data is read whole or refused, and what is left out is named.
#include "app/data/source.h"
#include "fuzz/packing.h"
#include "support/scratch.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;
using testing::Not;

// An image is one grey pixel, whose value tells it from the others.
class WholeData : public testing::Test {
 protected:
  static std::string dot(int value) { return fmt::format("P2 1 1 255 {}\n", value); }
  static std::string tar(const Members& members) { return archive_of(members, ".tar"); }

  static Members pets() {
    return {{"test/dog/1.pgm", dot(3)},
            {"train/cat/1.pgm", dot(1)},
            {"train/dog/1.pgm", dot(2)},
            {"train/dog/2.pgm", dot(4)}};
  }

  // The keys count from 0, the pixels from `first`, and the labels are 0 and 1 in turn.
  static Members shard(int first, int count) {
    Members members;
    for (int i = 0; i < count; ++i) {
      members.emplace_back(fmt::format("{}.pgm", i), dot(first + i));
      members.emplace_back(fmt::format("{}.cls", i), std::to_string(i % 2));
    }
    return members;
  }

  static Members joined(Members members, const Members& more) {
    members.insert(members.end(), more.begin(), more.end());
    return members;
  }

  void put(const Members& files) const {
    for (const auto& [name, bytes] : files) {
      fs::create_directories((folder_ / "data" / name).parent_path());
      write_file(folder_ / "data" / name, bytes);
    }
  }

  void put_only(const Members& files) const {
    fs::remove_all(folder_ / "data");
    put(files);
  }

  Splits load(const ReadOptions& options = {}, bool is_chosen = false) const {
    return DataSource(folder_ / "data", "mnist", catalogue().at("mnist"), options, is_chosen)
        .load();
  }

  std::string refused(const ReadOptions& options = {}) const {
    return refusal([&] { load(options); });
  }

  static std::vector<int> pixels_of(const Dataset& set) {
    return {set.image(0), set.image(set.count)};
  }
  static std::vector<int> labels_of(const Dataset& set) {
    return {set.labels.get(), set.labels.get() + set.count};
  }

  Scratch folder_;
};

TEST_F(WholeData, ATarCutBetweenMembersIsRefused) {
  const std::string cut = tar(pets()).substr(0, 3 * 1024);
  const std::string cut_shard = tar(shard(0, 4)).substr(0, 4 * 1024);
  for (const Members& files :
       std::vector<Members>{{{"pets.tar", cut}},
                            {{"pets.tar.gz", gzip(cut)}},
                            {{"pets.tar", gzip(cut)}},
                            {{"all.zip", archive_of({{"pets.tar", cut}}, ".zip")}},
                            {{"all.tar.xz", archive_of({{"pets.tgz", gzip(cut)}}, ".tar.xz")}},
                            {{"train-0.tar", tar(shard(0, 4))}, {"train-1.tar", cut_shard}},
                            {{"train-0.tar.gz", gzip(cut_shard)}}}) {
    put_only(files);
    for (const bool stream : {false, true}) {
      EXPECT_THAT(refused({.stream = stream}),
                  AllOf(HasSubstr(files.back().first), HasSubstr("blocks that close a tar")));
    }
  }
}

TEST_F(WholeData, JoinedTarsAreReadToTheEnd) {
  put({{"pets.tar", tar(pets()) + tar({{"train/dog/3.pgm", dot(5)}})}});
  EXPECT_THAT(pixels_of(load().train), ElementsAre(1, 2, 4, 5));
}

// A gzip under another name is unpacked in pieces, as a large one is.
TEST_F(WholeData, AGzipsChecksumIsComparedHoweverItIsUnpacked) {
  for (const char* name : {"pets.tar.gz", "pets.tar"}) {
    std::string packed = gzip(tar(pets()));
    put_only({{name, packed}});
    EXPECT_THAT(pixels_of(load().train), ElementsAre(1, 2, 4));
    packed[packed.size() - 6] ^= 1;
    put_only({{name, packed}});
    EXPECT_THAT(refused(), HasSubstr("damaged"));
  }
}

TEST_F(WholeData, AStreamedZipMembersChecksumIsCompared) {
  for (const char* method : {"compression=store", "compression=deflate,compression-level=1"}) {
    // Noise does not pack, so even deflate leaves it as it is, and a change to it goes unnoticed.
    std::string noise = "P5 20 20 255\n";
    for (uint32_t i = 1, bits = 1; i <= 400; ++i) noise += static_cast<char>((bits *= 48271) >> 24);
    const std::string name = "train/dog/" + std::string(600, 'a') + ".pgm";
    std::string zip = archive_of(joined(pets(), {{name, noise}}), ".zip", method);
    put_only({{"pets.zip", zip}});
    const ReadOptions streamed{.image_size = {1, 1}, .stream = true};
    EXPECT_EQ(load(streamed).train.files.read(3).view, noise);

    zip.at(zip.find(noise) + 99) ^= 1;
    put_only({{"pets.zip", zip}});
    const FileList files = load(streamed).train.files;
    EXPECT_EQ(files.read(0).view, dot(1));
    EXPECT_THAT(refusal([&] { files.read(3); }), HasSubstr("a.pgm is cut short or damaged"));
  }
}

TEST_F(WholeData, AFileThatChangesWhileItIsStreamedIsRefusedUntilTheNextStart) {
  Members swapped = pets();
  std::swap(swapped[1].second, swapped[2].second);
  for (const std::string suffix : {"", ".tar", ".zip"}) {
    const auto packed = [&](const Members& members) {
      return suffix.empty() ? members
                            : Members{{"pets" + suffix, archive_of(members, suffix.c_str())}};
    };
    put_only(packed(pets()));
    // Files that are written within one tick of the clock have the same times.
    for (const auto& [name, bytes] : packed(pets()))
      fs::last_write_time(folder_ / "data" / name, fs::file_time_type());
    const Splits before = load({.stream = true});
    EXPECT_EQ(before.train.files.read(0).view, dot(1));
    put(packed(swapped));
    EXPECT_THAT(refusal([&] { before.train.files.read(0); }), HasSubstr("has changed since"));
    const Splits after = load({.stream = true});
    EXPECT_EQ(after.train.files.read(0).view, dot(2));
    EXPECT_EQ(after.listing, before.listing);
  }
}

TEST_F(WholeData, OfMembersWithOneNameTheLastCountsAndIsNamed) {
  for (const std::string suffix : {".tar", ".zip"}) {
    put_only({{"pets" + suffix,
               archive_of(joined(pets(), {{"train/cat/1.pgm", dot(9)}}), suffix.c_str())}});
    const Splits data = load();
    EXPECT_THAT(pixels_of(data.train), ElementsAre(9, 2, 4));
    EXPECT_THAT(data.remarks,
                Contains(AllOf(HasSubstr("an earlier member"), HasSubstr("train/cat/1.pgm"))));
  }
  const std::string images = npy_of("|u1", "2, 1, 1", "ab");
  put_only(
      {{"set.npz",
        archive_of({{"x.npy", images}, {"y.npy", npy_of("|u1", "2,", "\1\1")}, {"x.npy", images}},
                   ".zip")}});
  EXPECT_THAT(load().remarks, Contains(AllOf(HasSubstr("an earlier member"), HasSubstr("x.npy"))));
}

TEST_F(WholeData, WhatCouldBeDataAndIsNotUsedIsNamed) {
  const std::string table = "label,a,b,c,d\n0,1,2,3,4\n1,4,3,2,1\n";
  const Members tables{{"train.csv", table}, {"test.csv", table}};
  Members idx;
  Members arrays;
  for (const std::string split : {"train", "test"}) {
    idx.emplace_back(split + "-images-idx3-ubyte", idx_file({2, 1, 1}, "ab"));
    idx.emplace_back(split + "-labels-idx1-ubyte", idx_file({2}, "\1\1"));
    arrays.emplace_back("x_" + split + ".npy", npy_of("|u1", "2, 1, 1", "ab"));
    arrays.emplace_back("y_" + split + ".npy", npy_of("|u1", "2,", "\1\1"));
  }
  const Members shards{{"train-0.tar", tar(shard(0, 2))}, {"val-0.tar", tar(shard(2, 2))}};
  const Members documents{{"README", ""}, {"notes.txt", ""}, {"run/model.safetensors", ""}};
  for (const auto& [data, extra, named] :
       std::vector<std::tuple<Members, std::string, std::string>>{
           {tables, "train (1).csv", "train (1).csv"},
           {tables, "more_train.parquet", "more_train.parquet"},
           {tables, "other_test.csv", "other_test.csv"},
           {tables, "train.csv.gz", "train.csv.gz"},
           {idx, "train-images-idx3-ubyte (1)", "train-images-idx3-ubyte (1)"},
           {idx, "photos/1.jpg", "photos"},
           {arrays, "x_extra.npy", "x_extra.npy"},
           {arrays, "extra.npz", "extra.npz"},
           {shards, "more/0.tar", "more"},
           {shards, "train-1.tar.part", "train-1.tar.part"},
           {pets(), "train/more.csv", "train/more.csv"},
           {pets(), "bird/a/b/c/1.pgm", "bird"},
           {pets(), "1.pgm", "1.pgm"}}) {
    for (const bool is_chosen : {false, true}) {
      put_only(joined(data, documents));
      EXPECT_THAT(load({}, is_chosen).remarks, Not(Contains(HasSubstr("not used")))) << extra;
      put({{extra, "x"}});
      EXPECT_THAT(load({}, is_chosen).remarks,
                  Contains(HasSubstr("data/" + named + " is not used")));
    }
  }
  put_only({{"mnist/set.zip", "x"}, {"mnist/train.csv", table}, {"mine.h5", "x"}});
  EXPECT_THAT(load({}, /*is_chosen=*/true).remarks,
              Contains(AllOf(HasSubstr("data/mine.h5 is not used"), HasSubstr("mnist/set.zip"))));
  put_only({{"set.npz", archive_of(joined(arrays, {{"x_more.npy", ""}}), ".zip")}});
  EXPECT_THAT(load().remarks, Contains(HasSubstr("set.npz/x_more.npy is not used")));
  put_only({{"val.csv", table}, {"test.csv", table}});
  EXPECT_THAT(load({.testing = true}).remarks, Contains(HasSubstr("val.csv is not used")));
}

TEST_F(WholeData, TheArchivesInACompressedTarMayComeInAnyOrder) {
  put({{"all.tar.xz", archive_of({{"train/dog.tar", tar({{"1.pgm", dot(2)}})},
                                  {"devkit.tar", "no archive"},
                                  {"test/dog.tar", tar({{"1.pgm", dot(3)}})},
                                  {"train/cat.tgz", gzip(tar({{"1.pgm", dot(1)}}))}},
                                 ".tar.xz")}});
  const Splits data = load();
  EXPECT_THAT(pixels_of(data.train), ElementsAre(1, 2));
  EXPECT_THAT(pixels_of(data.test), ElementsAre(3));
  EXPECT_THAT(data.remarks, Contains(HasSubstr("devkit.tar is not used")));
}

class Shards : public WholeData {
 protected:
  void put_info(const std::string& splits, const char* name = "_info.json") const {
    put({{name, R"({"splits": {)" + splits + "}}"}});
  }

  const Members test_shard_{{"test-0.tar", tar(shard(50, 2))}};
};

TEST_F(Shards, AKeyMayComeAgain) {
  put(joined(test_shard_, {{"train-0.tar", tar(joined(shard(0, 10), shard(10, 10)))}}));
  std::vector<int> all(20);
  std::iota(all.begin(), all.end(), 0);
  EXPECT_THAT(pixels_of(load().train), ElementsAreArray(all));
  for (int& value : all) value %= 2;
  EXPECT_THAT(labels_of(load().train), ElementsAreArray(all));
  put({{"train-0.tar", tar(joined(shard(0, 1), shard(1, 1)))}});
  EXPECT_THAT(refused(), HasSubstr("0.pgm is of a sample with 2 images and 2 .cls"));
}

TEST_F(Shards, AreReadAsWebdatasetAndTimmReadThem) {
  const std::string train = tar({{"__meta__/0.cls", "x"},
                                 {"a.cls", "\xef\xbb\xbf+1\r\n"},
                                 {"b.CLS", std::string("\xff\xfe\x32\0", 4)},
                                 {"b.mask.png", dot(9)},
                                 {"b.jpg", dot(2)},
                                 {"._b.jpg", "x"},
                                 {"a.pnm", dot(1)}});
  const Members files = joined(test_shard_, {{"train-0.tar", train}});
  for (const Members& way : {files, {{"shards.zip", archive_of(files, ".zip")}}}) {
    put_only(way);
    const Splits data = load();
    EXPECT_THAT(pixels_of(data.train), ElementsAre(1, 2));
    EXPECT_THAT(labels_of(data.train), ElementsAre(1, 2));
    EXPECT_THAT(data.remarks, Contains(HasSubstr("b.mask.png is not used")));
  }
}

TEST_F(Shards, WithoutLabelsAreNoClasses) {
  const std::string captioned = tar({{"0.pgm", dot(1)}, {"0.txt", "a cat"}});
  put({{"00000.tar", captioned}, {"00001.tar", captioned}});
  EXPECT_THAT(refused(), HasSubstr("0 .cls files"));
}

TEST_F(Shards, TimmsInfoGivesTheSplits) {
  for (const char* name : {"_info.json", "info.json"}) {
    put_only({{"a-08.tar", tar(shard(0, 2))},
              {"a-09.tar", tar(shard(2, 1))},
              {"a-10.tar", tar(shard(3, 2))},
              {"held/b.tar", tar(shard(5, 2))}});
    for (const std::string filenames : {R"(["a-09.tar", "./a-08.tar"])", R"("a-{08..09}.tar")"}) {
      put_info(R"("train_small": {"filenames": ["a-08.tar"]},
                  "validation": {"filenames": ["held/b.tar"], "shard_lengths": [2]},
                  "train": {"num_samples": 3, "filenames": )" +
                   filenames + "}",
               name);
      const Splits data = load();
      EXPECT_THAT(pixels_of(data.train), ElementsAre(0, 1, 2));
      EXPECT_THAT(pixels_of(data.test), ElementsAre(5, 6));
      EXPECT_THAT(data.remarks, AllOf(Contains(HasSubstr("a-10.tar is not used")),
                                      Contains(HasSubstr("the split 'train_small'"))));
    }
    fs::remove(folder_ / "data/a-09.tar");
    EXPECT_THAT(refused({.testing = true}), HasSubstr("a-09.tar is missing"));
    fs::remove(folder_ / "data/a-08.tar");
    EXPECT_THAT(refused(), HasSubstr("a-08.tar is missing"));
    EXPECT_THAT(pixels_of(load({.testing = true}).test), ElementsAre(5, 6));
  }
}

TEST_F(Shards, ThatDisagreeWithTimmsInfoAreRefused) {
  put(joined(test_shard_, {{"train-0.tar", tar(shard(0, 2))}}));
  for (const auto& [splits, cause] : std::map<std::string, std::string>{
           {R"("train": {"num_samples": 4})", "counts 4 samples in train, and there are 2"},
           {R"("val": {"num_samples": 1})", "counts 1 samples in val, and there are 0"},
           {R"("train": {"filenames": ["train-0.tar"], "shard_lengths": [3]})",
            "counts 3 samples in train-0.tar"},
           {R"("train": {"filenames": "train-0.tar"}, "test": {"filenames": "train-0.tar"})",
            "both to train and to test on"},
           {R"("train": {"filenames": [1]})", "the filenames of 'train' must be a list"},
           {R"("train": {)", "_info.json: "}}) {
    put_info(splits);
    EXPECT_THAT(refused(), HasSubstr(cause));
  }
  put_info(R"("train": {"num_samples": 1})");
  EXPECT_THAT(load().remarks, Contains(HasSubstr("the shards hold 2, which are all used")));
}

TEST_F(Shards, TimmsAltLabelIsTheClass) {
  put({{"train-0.tar", tar(shard(0, 2))},
       {"val-0.tar", tar({{"0.cls", "0"},
                          {"0.json", R"({"real": 1})"},
                          {"0.pgm", dot(7)},
                          {"1.json", R"({"real": -1})"},
                          {"1.pgm", dot(8)}})}});
  put_info(R"("validation": {"filenames": ["val-0.tar"], "num_samples": 2, "alt_label": "real"})");
  const Splits data = load();
  EXPECT_THAT(pixels_of(data.test), ElementsAre(7));
  EXPECT_THAT(labels_of(data.test), ElementsAre(1));
  EXPECT_THAT(data.remarks, Contains(HasSubstr("skipped 1 sample whose 'real' is negative")));
}

}  // namespace
}  // namespace ddp

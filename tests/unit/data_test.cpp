// Data as people have it: the same images must come out, or a message that names the cause.
#include <bit>
#include <random>
#include <regex>

#include "app/data/figure.h"
#include "app/data/source.h"
#include "fuzz/packing.h"
#include "fuzz/parsers.h"
#include "support/scratch.h"

namespace ddp {
namespace {

using namespace std::string_literals;
using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

class UsersData : public testing::Test {
 protected:
  void put(const fs::path& name, const std::string& bytes) const {
    fs::create_directories((folder_ / "data" / name).parent_path());
    write_file(folder_ / "data" / name, bytes);
  }

  void clear() const { fs::remove_all(folder_ / "data"); }

  Splits load(const ReadOptions& options = {}, const fs::path& level = "data") const {
    const DataSource source(folder_ / level, "mnist", catalogue().at("mnist"), options);
    EXPECT_FALSE(source.needs_download());
    return source.load();
  }

  std::string refused(const ReadOptions& options = {}) const {
    return refusal([&] { load(options); });
  }

  static void expect_equal(const Dataset& a, const Dataset& b) {
    ASSERT_EQ(std::tie(a.count, a.channels, a.height, a.width),
              std::tie(b.count, b.channels, b.height, b.width));
    EXPECT_TRUE(std::equal(a.image(0), a.image(a.count), b.image(0)));
    EXPECT_TRUE(std::equal(a.labels.get(), a.labels.get() + a.count, b.labels.get()));
  }

  void expect_clean(const Splits& read) const {
    expect_equal(read.train, data_.train);
    expect_equal(read.test, data_.test);
  }

  static std::vector<int> labels_of(const Dataset& set) {
    return {set.labels.get(), set.labels.get() + set.count};
  }
  static std::vector<int> pixels_of(const Dataset& set) {
    return {set.image(0), set.image(set.count)};
  }

  Scratch folder_;
  const Splits data_{toy_dataset(40, 4, 4, 5, 1), toy_dataset(12, 4, 4, 5, 2)};
};

class IdxFamily : public UsersData {
 protected:
  template <class T>
  static std::string typed_file(int type, const std::vector<uint32_t>& shape,
                                const std::vector<T>& values) {
    std::string elements;
    for (const T value : values) {
      const auto bytes = std::bit_cast<std::array<char, sizeof(T)>>(value);
      elements.append(bytes.rbegin(), bytes.rend());
    }
    std::string file = idx_file(shape, elements);
    file[2] = static_cast<char>(type);
    return file;
  }

  // `name` has a {} for the split, one for the role, and one for the dimensions.
  template <class T>
  void put_all(const std::string& name, int type, double divisor = 1,
               const char* test = "t10k") const {
    for (const auto& [split, set] :
         {std::pair("train", data_.train), std::pair(test, data_.test)}) {
      std::vector<T> pixels(set.image(0), set.image(set.count));
      for (T& pixel : pixels) pixel = static_cast<T>(pixel / divisor);
      const auto count = static_cast<uint32_t>(set.count);
      put(fmt::format(fmt::runtime(name), split, "images", 3),
          typed_file(type, {count, 4, 4}, pixels));
      put(fmt::format(fmt::runtime(name), split, "labels", 1),
          typed_file(type, {count}, std::vector<T>(set.labels.get(), set.labels.get() + count)));
    }
  }
};

TEST_F(IdxFamily, UnderTheNamesThatToolsLeave) {
  for (const char* name :
       {"{}-{}.idx{}-ubyte", "{}-{}-idx{}-ubyte.gz", "{}-{}-idx{}-ubyte (1).gz",
        "{}_{}_idx{}_ubyte", "{0}-{1}-idx{2}-ubyte/{0}-{1}.idx{2}-ubyte",
        "archive/{}-{}-idx{}-ubyte", "MNIST/{}-{}-IDX{}-UBYTE", "my-{}-{}-idx{}-ubyte"}) {
    SCOPED_TRACE(name);
    clear();
    put_all<uint8_t>(name, 0x08);
    put("._train-images-idx3-ubyte", "from macOS");
    expect_clean(load());
  }
}

TEST_F(IdxFamily, WithAnyElementType) {
  const std::string name = "{}-{}-idx{}-ubyte";
  for (const auto& put_files : std::vector<std::function<void()>>{
           [&] { put_all<int16_t>(name, 0x0b); }, [&] { put_all<int32_t>(name, 0x0c); },
           [&] { put_all<double>(name, 0x0e); }, [&] { put_all<float>(name, 0x0d, 255); }}) {
    put_files();
    expect_clean(load());
  }
  EXPECT_THAT(load().remarks, Contains(HasSubstr("fractions from 0 to 1")));
  for (const double divisor : {-255.0, 0.5, 2.0}) {
    put_all<float>(name, 0x0d, divisor);
    EXPECT_THAT(refused(), AllOf(HasSubstr("has the pixel"), HasSubstr("0 to 255")));
  }
}

TEST_F(IdxFamily, WithChannelsAndManyClasses) {
  for (const std::string split : {"train", "t10k"}) {
    put(split + "-images-idx4-ubyte", idx_file({1, 4, 1, 3}, "adgbehcfijkl"));
    put(split + "-labels-idx1-int", typed_file<int32_t>(0x0c, {1}, {999}));
  }
  const Dataset data = load().train;
  EXPECT_THAT(std::tie(data.channels, data.height, data.classes), testing::FieldsAre(3, 4, 1000));
  EXPECT_EQ(std::string(data.image(0), data.image(1)), "abcjdefkghil");
}

TEST_F(IdxFamily, FlatRowsTakeTheShapeThatIsGiven) {
  for (const std::string split : {"train", "t10k"}) {
    put(split + "-images-idx2-ubyte", idx_file({1, 6}, "az0az9"));
    put(split + "-labels-idx1-ubyte", idx_file({1}, "\x7f"));
  }
  const Splits data = load({.image_size = {2, 3}});
  EXPECT_EQ(std::string(data.test.image(0), data.test.image(1)), "az0az9");
  EXPECT_THAT(data.remarks, Contains(HasSubstr("the labels go up to 127, but only 1")));
}

TEST_F(IdxFamily, EmnistsSplitsAreListedAndPicked) {
  put_all<uint8_t>("emnist-letters-{}-{}-idx{}-ubyte.gz", 0x08, 1, "test");
  EXPECT_THAT(load().remarks, Contains(HasSubstr("transposed")));
  put_all<uint8_t>("emnist-digits-{}-{}-idx{}-ubyte.gz", 0x08, 2, "test");
  EXPECT_THAT(refused(), HasSubstr("emnist-digits, emnist-letters. Pick one with --subset"));
  expect_clean(load({.subset = "letters"}));
  EXPECT_THAT(refused({.subset = "byclass"}), HasSubstr("no files of the --subset 'byclass'"));
}

TEST_F(IdxFamily, AGzipBombIsRefused) {
  put_all<uint8_t>("{}-{}-idx{}-ubyte", 0x08);
  put("train-images-idx3-ubyte", gzip(idx_file({40, 4, 4}, std::string(1 << 20, 0))));
  EXPECT_THAT(refused(), HasSubstr("more than its header promises"));
}

class Csv : public UsersData {
 protected:
  using Edit = std::function<std::string(const std::string&)>;

  static Edit replace(const char* pattern, const char* with) {
    return [=](const std::string& text) {
      return std::regex_replace(text, std::regex(pattern), with);
    };
  }

  // As Kaggle's.
  static std::string table(const Dataset& set, double divisor = 1) {
    std::string text = "label";
    for (int i = 0; i < set.features(); ++i) text += fmt::format(",pixel{}", i);
    for (int i = 0; i < set.count; ++i) {
      text += fmt::format("\n{}", set.labels.get()[i]);
      for (const uint8_t* p = set.image(i); p < set.image(i + 1); ++p)
        text += fmt::format(",{:.4g}", *p / divisor);
    }
    return text + "\n";
  }

  void put_both(const std::vector<Edit>& edits, double divisor = 1) const {
    for (const auto& [name, set] :
         {std::pair("train.csv", data_.train), std::pair("test.csv", data_.test)}) {
      std::string text = table(set, divisor);
      for (const Edit& edit : edits) text = edit(text);
      put(name, text);
    }
  }

  const Edit no_header_ = replace("label.*\n", "");
  const Edit label_last_ = replace("(\\w+),(.*)", "$2,$1");
};

TEST_F(Csv, AsProgramsAndSpreadsheetsSaveIt) {
  const auto prefix = [](const char* start) {
    return [=](const std::string& text) { return start + text; };
  };
  const Edit utf16 = [](const std::string& text) {
    std::string wide = "\xff\xfe";
    for (const char c : text) wide += {c, '\0'};
    return wide;
  };
  const std::vector<std::vector<Edit>> ways{{},
                                            {no_header_},
                                            {label_last_},
                                            {no_header_, label_last_},
                                            {replace(",", ";")},
                                            {replace(",", "\t"), utf16},
                                            {replace(",", "|")},
                                            {replace(",", " ")},
                                            {replace(",", " , ")},
                                            {replace("\n", "\r\n"), prefix("\xef\xbb\xbf")},
                                            {replace("\n", "\r")},
                                            {replace("\n", "\n,,\n\n")},
                                            {prefix("My data,,,\n2024\n\n")},
                                            {no_header_, prefix("sep=,\n\"Digits,\nscanned\"\n")},
                                            {replace("\\w+", "\"$&\"")},
                                            {replace("\\b\\d+\\b", "$&.0")},
                                            {replace(",", ";"), replace("\\b\\d+\\b", "$&,00")},
                                            {replace("\n", ",\n")},
                                            {no_header_, replace(".+", ",$&")},
                                            {replace("\n(\\d)", "\n7,$1"), prefix(",")},
                                            {replace("label", "Etikett")},
                                            {replace("pixel", ""), replace("label", "CLASS")},
                                            {prefix("# ")},
                                            {gzip}};
  for (const auto& edits : ways) {
    SCOPED_TRACE(&edits - ways.data());
    put_both(edits);
    expect_clean(load());
  }
  put_both({replace(",", ";"), replace("\\.", ",")}, /*divisor=*/255);
  expect_clean(load());
  fs::rename(folder_ / "data/train.csv", folder_ / "data/mnist_train.csv");
  fs::rename(folder_ / "data/test.csv", folder_ / "data/mnist_test.csv");
  expect_clean(load());
  expect_clean(load({}, "data/mnist_train.csv"));
}

TEST_F(Csv, NamesForLabels) {
  put_both({replace("\n(\\d)", "\nclass $1")});
  expect_clean(load());
  EXPECT_EQ(load().class_names.at(4), "class 4");
}

TEST_F(Csv, ABadRowIsNamedByItsLine) {
  const std::string pixels = ",1,2,3,4,5,6,7,8,9,10,11,12,13,14,15";
  for (const auto& [row, cause] :
       std::map<std::string, std::string>{{"1" + pixels, "16 cells where the others have 17"},
                                          {"1,x" + pixels, "'x' in column 2"},
                                          {"1," + pixels, "'' in column 2"},
                                          {"1,256" + pixels, "the pixel 256"},
                                          {"1,-1" + pixels, "the pixel -1"},
                                          {"1,nan" + pixels, "the pixel nan"},
                                          {"1,0.5" + pixels, "the pixel 0.5 after larger"},
                                          {"NA,1" + pixels, "the label 'NA'"},
                                          {"1.5,1" + pixels, "the label '1.5'"},
                                          {"\"1", "a quote that is not closed"}}) {
    put("train.csv", "Title\n" + table(data_.train) + "\n" + row);
    EXPECT_THAT(refused(), HasSubstr("train.csv: line 44 has " + cause));
  }
}

TEST_F(Csv, APixelIsNeverTakenForALabel) {
  const Edit no_label = replace("(^|\n)\\w+,", "$1");
  for (const auto& edits : {std::vector{no_label}, std::vector{no_header_, no_label}}) {
    put_both(edits);
    EXPECT_THAT(refused(), HasSubstr("has no labels"));
    put("train.csv", table(data_.train));
    const Splits data = load();
    EXPECT_THAT(data.remarks,
                AllOf(Contains(HasSubstr("test.csv has pixels but no labels")),
                      Contains(HasSubstr("1 of the 40 training images are held out"))));
    EXPECT_EQ(std::pair(data.train.count, data.test.count), std::pair(39, 1));
  }
  put_both({no_header_, replace("\\d+(\\d)\n", "$1\n")});
  EXPECT_THAT(refused(), HasSubstr("Give --label-column"));
  EXPECT_EQ(load({.label_column = "first"}).train.classes, 5);
}

TEST_F(Csv, TheTestTablesLabelsAreNotTakenOnTrust) {
  put("train.csv", table(data_.train));
  put("test.csv", replace("label", "row_id")(table(data_.test)));
  EXPECT_THAT(load().remarks, Contains(HasSubstr("but no labels")));
  put("test.csv", label_last_(table(data_.test)));
  expect_clean(load());
  put("test.csv", replace("(^|\n)\\d+", "$010")(label_last_(no_header_(table(data_.test)))));
  EXPECT_THAT(refused(), HasSubstr("does not look like the labels"));
}

TEST_F(Csv, NumberedColumnsAreTakenInTheirOrder) {
  put_both({replace("(\\w+),(\\w+),(.*)", "$1,$3,$2")});
  expect_clean(load());
}

TEST_F(Csv, UnderOtherNamesOrWithAWarningThatItIsNotUsed) {
  for (const auto& [train, test, level] :
       {std::tuple("train_data.csv", "test_data.csv", "data"),
        std::tuple("train.csv", "val.csv", "data"),
        std::tuple("guitar_train.csv", "guitar_test.csv", "data/guitar_train.csv")}) {
    clear();
    put(train, table(data_.train));
    put(test, table(data_.test));
    expect_clean(load({}, level));
    expect_equal(load({.testing = true}, fs::path("data") / test).test, data_.test);
  }
  clear();
  put("digits.csv", table(data_.train));
  write_dataset(folder_ / "data/mnist", data_);
  EXPECT_THAT(load().remarks, Contains(HasSubstr("digits.csv is not used")));
}

TEST_F(Csv, ZerosAndOnesAreBlackAndWhite) {
  put("train.csv", "label,a,b,c,d\n0,0,1,1,0\n");
  put("test.csv", "label,a,b,c,d\n0,1,1,1,0\n");
  const Splits data = load();
  EXPECT_THAT(pixels_of(data.train), ElementsAre(0, 255, 255, 0));
  EXPECT_THAT(pixels_of(data.test), ElementsAre(255, 255, 255, 0));
  EXPECT_THAT(data.remarks, Contains(HasSubstr("all 0 or 1")));
  EXPECT_TRUE(data.was_read_otherwise);
}

TEST_F(Csv, LabelsThatAreNoClassNumbersAreNames) {
  put_both({replace("\n[0-2],", "\n-1,"), replace("\n[34],", "\n+1.0,")});
  EXPECT_THAT(load().class_names, ElementsAre("-1", "1"));
  EXPECT_EQ(load().train.labels.get()[0], data_.train.labels.get()[0] > 2 ? 1 : 0);
  put("train.csv",
      read_file(folder_ / "data/train.csv") + "nan,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16");
  EXPECT_THAT(refused(), HasSubstr("line 42 has the label 'nan'"));
  std::string digits = "label,a,b,c,d\nblank,1,2,3,4\n";
  for (int i = 0; i < 9; ++i) digits += fmt::format("{},1,2,3,4\n", i);
  put("train.csv", digits);
  put("test.csv", digits);
  EXPECT_THAT(labels_of(load().train), ElementsAre(9, 0, 1, 2, 3, 4, 5, 6, 7, 8));
  EXPECT_EQ(load().class_names.back(), "blank");
}

TEST_F(Csv, SlipsInLabelsAreNamed) {
  put_both({replace("\n(\\d)", "\ncat$1")});
  EXPECT_THAT(load().remarks, Not(Contains(HasSubstr("warning"))));
  const std::string clean = read_file(folder_ / "data/train.csv");
  const std::string pixels = ",1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16\n";
  put("train.csv", clean + "CAT1" + pixels + "cat1." + pixels);
  EXPECT_THAT(load().remarks, Contains(HasSubstr("'CAT1' (1), 'cat1.' (1). Look for a slip")));
  put("train.csv", clean + "\xea\xee\xf2" + pixels);
  EXPECT_THAT(refused(), HasSubstr(R"(line 42 has the label '\xea\xee\xf2', which is not UTF-8)"));
}

TEST_F(Csv, AColumnOfTextIsNamed) {
  put_both({replace("(\\d)\n", "$1,Training\n"), replace("pixel15,Training", "pixel15,Usage")});
  EXPECT_THAT(refused(), AllOf(HasSubstr("column 18 ('usage')"), HasSubstr("holds text")));
  put("train.csv", "file,label\na.png,1\nb.png,0\n");
  EXPECT_THAT(refused(), AllOf(HasSubstr("column 1 ('file')"), HasSubstr("names image files")));
}

TEST_F(Csv, AValidationTableIsKeptAndATableMayBeZipped) {
  put_both({});
  EXPECT_FALSE(load().was_read_otherwise);
  put("val.csv.zip", archive_of({{"val.csv", table(data_.train)}}, ".zip"));
  expect_clean(load());
  expect_equal(load().validation, data_.train);
  const Splits colour = load({.image_size = {4, 4}, .channels = 3});
  EXPECT_EQ(colour.validation.features(), 48);
  EXPECT_TRUE(
      std::equal(data_.train.image(0), data_.train.image(1), colour.validation.image(0) + 32));
}

class ImageFolders : public UsersData {
 protected:
  void put_folders(const char* test) const {
    for (const auto& [split, set] :
         {std::pair("train", data_.train), std::pair(test, data_.test)}) {
      for (int i = 0; i < set.count; ++i) {
        const Image image{1, 4, 4, {set.image(i), set.image(i + 1)}};
        put(fmt::format("{}/{}/{}.{}", split, 8 + set.labels.get()[i], i,
                        i % 2 == 0 ? "png" : "PNG"),
            png_of(with_channels(image, i % 3 == 0 ? 3 : 1)));
      }
    }
  }

  static Dataset by_class(const Dataset& set) {
    std::vector<int32_t> order(set.count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int i) { return set.labels.get()[i]; });
    return set.subset(order);
  }
};

TEST_F(ImageFolders, InFoldersByClassAmongStrayFiles) {
  put_folders("val");
  for (const char* stray : {"train/8/Thumbs.db", "train/8/._0.png", "train/notes.txt",
                            "train/.ipynb_checkpoints/0.png", "test/0.png"})
    put(stray, "x");
  const Splits data = load();
  expect_equal(data.train, by_class(data_.train));
  expect_equal(data.test, by_class(data_.test));
  EXPECT_THAT(data.class_names, ElementsAre("8", "9", "10", "11", "12"));
  EXPECT_THAT(data.remarks, Contains(HasSubstr("ignored 1 file")));
  EXPECT_EQ(load({}, "data/train").test.count, 4);

  fs::rename(folder_ / "data/train/8", folder_ / "data/train/train");
  put("train/films/0.gif", "x");
  const Splits unsplit = load({}, "data/train");
  EXPECT_EQ(unsplit.class_names.back(), "train");
  EXPECT_THAT(unsplit.remarks, Contains(HasSubstr("films has no image")));
}

TEST_F(ImageFolders, OfOtherSizesOrInColourOrBroken) {
  put_folders("test");
  put("test/12/red.png", png_of({3, 1, 2, {255, 255, 0, 0, 0, 0}}));
  EXPECT_THAT(refused(), AllOf(HasSubstr("red.png is 1x2"), HasSubstr("--image-size")));
  const Dataset test = load({.image_size = {2, 1}}).test;
  EXPECT_THAT(std::vector(test.image(12), test.image(13)), ElementsAre(255, 255, 0, 0, 0, 0));
  put("test/12/red.png", "\x89PNG cut short");
  EXPECT_THAT(refused(), HasSubstr("red.png: "));
  put("test/13/new.png", "");
  EXPECT_THAT(refused(), HasSubstr("13 is a class that the training set lacks"));
}

// Images of one grey pixel, whose value tells them apart.
class Layouts : public UsersData {
 protected:
  static std::string dot(int value, int white = 255) {
    return fmt::format("P2 1 1 {} {}\n", white, value);
  }

  static Members pets(const std::string& top = "") {
    return {{top + "train/cat/1.pgm", dot(1)},
            {top + "train/dog/1.pgm", dot(2)},
            {top + "test/dog/1.pgm", dot(3)}};
  }

  void put_only(const Members& members) const {
    clear();
    for (const auto& [name, content] : members) put(name, content);
  }

  static void expect_pets(const Splits& data) {
    EXPECT_THAT(data.class_names, ElementsAre("cat", "dog"));
    EXPECT_THAT(pixels_of(data.train), ElementsAre(1, 2));
    EXPECT_THAT(pixels_of(data.test), ElementsAre(3));
    EXPECT_THAT(labels_of(data.test), ElementsAre(1));
    EXPECT_TRUE(data.is_users_own);
  }
};

TEST_F(Layouts, AreFoundBelowTheFolderAndInArchives) {
  const auto tar = [](const Members& members) { return archive_of(members, ".tar"); };
  const Members classes{{"cat.tar", tar({{"1.pgm", dot(1)}})},
                        {"dog.tar", tar({{"1.pgm", dot(2)}})}};
  const std::vector<Members> ways{
      pets("flowers/"),
      pets("a/b/c/"),
      {{"imagenet.tar", tar(pets("./"))}},
      {{"pets.zip", archive_of(pets("pets/"), ".zip")}},
      {{"pets.tgz", archive_of(pets("/abs/"), ".tgz")}},
      {{"all.zip", archive_of({{"pets.tar", tar(pets())}}, ".zip")}},
      {{"train.tar", tar(classes)}, {"test.zip", archive_of({{"test/dog/1.pgm", dot(3)}}, ".zip")}},
      {{"seg_train/seg_train/cat/1.pgm", dot(1)},
       {"seg_train/seg_train/dog/1.pgm", dot(2)},
       {"test/dog/1.pgm", dot(3)}},
      {{"pets.tar",
        tar({{"one", dot(1)}, {"train/cat/1.pgm", "-> ../../one"}, pets()[1], pets()[2]})}}};
  for (const Members& way : ways) {
    SCOPED_TRACE(way[0].first);
    put_only(way);
    expect_pets(load());
    if (way.size() == 1) expect_pets(load({}, "data/" + way[0].first));
  }
}

TEST_F(Layouts, ClassesMayHaveAnyNameAndDepth) {
  for (const auto& [first, second] :
       {std::pair("invalid", "valid"), std::pair("cup", "test tube"),
        std::pair("car/images", "train/images"), std::pair("a/1/2/3/4/5", "b/1")}) {
    put_only({{first + "/1.pgm"s, dot(1)}, {second + "/1.pgm"s, dot(2)}});
    EXPECT_THAT(load().class_names,
                ElementsAre(*fs::path(first).begin(), *fs::path(second).begin()));
  }
}

TEST_F(Layouts, WhatIsUnclearIsRefusedByName) {
  Members two = pets("pets/");
  std::ranges::copy(pets("zoo/"), std::back_inserter(two));
  for (const auto& [members, cause] : std::map<Members, std::string>{
           {two, "holds 2 data sets"},
           {{{"train/cat.1.pgm", dot(1)}, {"test/1.pgm", dot(1)}},
            "holds test/, train/, and no data set"},
           {{{"images/1.pgm", dot(1)}, {"labels.csv", "1.pgm,0"}},
            "holds images/, labels.csv, and no data set"},
           {{{"mnist/mine.h5", "x"}}, "holds mnist/, and no data set"},
           {{{"caf\xe9/1.pgm", dot(1)}, {"th\xe9/1.pgm", dot(1)}}, R"(th\xe9 is not UTF-8)"}}) {
    put_only(members);
    EXPECT_THAT(refused(), HasSubstr(cause));
  }
}

TEST_F(Layouts, TheUsersDataComesBeforeADownloadUnlessThatIsChosen) {
  put_only(pets());
  write_dataset(folder_ / "data/mnist", data_);
  expect_pets(load());
  const Splits chosen =
      DataSource(folder_ / "data", "mnist", catalogue().at("mnist"), {}, true).load();
  expect_clean(chosen);
  EXPECT_FALSE(chosen.is_users_own);
  put_only(
      {{"catalogue.json", "{}"}, {"cifar10/cifar-10-binary.tar.gz", "x"}, {"empty/.keep", ""}});
  EXPECT_TRUE(DataSource(folder_ / "data", "mnist", catalogue().at("mnist")).needs_download());
}

TEST_F(Layouts, ImagesComeBeforeATableThatDescribesThem) {
  put_only(pets());
  put("Train.csv",
      "Width,Height,X1,Y1,ClassId,Path\n1,1,0,0,0,train/cat/1.pgm\n1,1,0,0,1,train/dog/1.pgm\n");
  expect_pets(load());
  EXPECT_THAT(load().remarks, Contains(HasSubstr("Train.csv is not used")));
}

TEST_F(Layouts, AThirdSplitIsTheValidationSet) {
  put_only(pets());
  EXPECT_FALSE(load().validation.pixels);
  put("valid/cat/1.pgm", dot(4));
  expect_pets(load());
  EXPECT_THAT(pixels_of(load({.image_size = {1, 2}}).validation), ElementsAre(4, 4));
}

TEST_F(Layouts, TinyImageNetsAnnotationsAreUsed) {
  put_only({{"train/cat/images/1.pgm", dot(1)},
            {"train/dog/images/1.pgm", dot(2)},
            {"val/images/0.pgm", dot(3)},
            {"test/images/0.pgm", dot(4)},
            {"val/val_annotations.txt", "0.pgm\tdog\t0\t0\t1\t1\r\n"}});
  expect_pets(load());
  EXPECT_THAT(load().remarks, Contains(HasSubstr("test/images is no class of the training set")));
  put("val/images/1.pgm", dot(5));
  EXPECT_THAT(refused(), HasSubstr("1.pgm has no line in"));
}

TEST_F(Layouts, ClassesAreNumberedInEitherOrder) {
  put_only({{"train/2/1.pgm", dot(2)}, {"train/10/1.pgm", dot(10)}, {"test/2/1.pgm", dot(2)}});
  EXPECT_THAT(labels_of(load().train), ElementsAre(0, 1));
  const Splits data = load({.class_order = "torchvision"});
  EXPECT_THAT(data.class_names, ElementsAre("10", "2"));
  EXPECT_THAT(labels_of(data.train), ElementsAre(1, 0));
}

TEST_F(Layouts, SixteenBitsHaveOneScale) {
  put_only({{"train/a/1.pgm", dot(200, 65535)},
            {"train/b/1.pgm", dot(4000, 65535)},
            {"test/a/1.pgm", dot(208, 65535)}});
  const Splits data = load();
  EXPECT_EQ(data.full_scale, 4095);
  EXPECT_THAT(pixels_of(data.train), ElementsAre(12, 250));
  EXPECT_THAT(pixels_of(data.test), ElementsAre(13));
  const Splits clipped = load({.full_scale = 1023});
  EXPECT_THAT(pixels_of(clipped.train), ElementsAre(50, 255));
  EXPECT_THAT(clipped.remarks, Contains(HasSubstr("warning: values above 1023")));
}

TEST_F(Layouts, ImagesGetTheModelsChannels) {
  put_only(pets());
  EXPECT_THAT(pixels_of(load({.channels = 3}).test), ElementsAre(3, 3, 3));
  put("test/dog/1.pgm", "P3 1 1 255 255 0 0");
  EXPECT_THAT(pixels_of(load({.channels = 1}).test), ElementsAre(76));
}

TEST_F(Layouts, BadFilesAreNamedAtOnceUpToTwenty) {
  put_only(pets());
  for (const char* name : {"train/cat/0.jpg", "train/dog/a\nb.jpg", "test/dog/2.jpg"})
    put(name, "");
  EXPECT_THAT(refused(), AllOf(HasSubstr("3 files"), HasSubstr("cat/0.jpg: it is empty"),
                               HasSubstr(R"(a\nb.jpg)"), HasSubstr("dog/2.jpg")));
  for (int i = 0; i < 22; ++i) put(fmt::format("test/cat/{}.jpg", i), "<html>");
  EXPECT_THAT(refused(), AllOf(HasSubstr("25 files"), HasSubstr("and 5 more")));
}

TEST_F(Layouts, ALoopOfLinksIsRefused) {
  put_only(pets());
  fs::create_directory_symlink(".", folder_ / "data/train/cat/again");
  EXPECT_THAT(refused(), HasSubstr("more than 32 folders deep"));
}

TEST_F(Layouts, AnArchiveIsKeptWithinItselfAndItsLimits) {
  write_file(folder_ / "outside.pgm", dot(9));
  const auto with = [](const std::string& name, const std::string& content, const char* suffix) {
    Members members = pets();
    members.emplace_back(name, content);
    return archive_of(members, suffix);
  };
  std::string nested = archive_of(pets(), ".tar");
  for (int i = 0; i < 3; ++i) nested = archive_of({{"a.tar", nested}}, ".tar");
  std::string deep;
  for (int i = 0; i < 40; ++i) deep += "a/";
  const std::string zip = archive_of(pets(), ".zip");
  std::string flipped = zip;
  flipped[zip.find("PK\1\2") + 16] ^= 1;  // the first member's checksum
  for (const auto& [archive, cause] : std::map<std::string, std::string>{
           {with("../outside.pgm", dot(9), ".zip"), "../outside.pgm, which lies outside it"},
           {with("train/cat/2.pgm", "-> ../../../outside.pgm", ".tar"),
            "2.pgm is a link to no file within"},
           {with("train/cat/2.pgm", "-> " + (folder_ / "outside.pgm").string(), ".zip"),
            "2.pgm is a link to no file within"},
           {with("zeros", std::string(80 << 20, '\0'), ".tar.bz2"), "unpacks to over 1032 times"},
           {with(deep + "1.pgm", "", ".tar"), "or 32 folders"},
           {nested, "lies within 3 other archives"},
           {flipped, "damaged"},
           {zip.substr(0, zip.size() - 30), "cut short"},
           {archive_of(pets(), ".tar").substr(0, 2100), "cut short"}}) {
    put_only({{"pets.zip", archive}});
    EXPECT_THAT(refused(), HasSubstr(cause));
  }
}

TEST(Figure, AThinDarkLineOnPaperBecomesAThickLightOneInTheMiddle) {
  Image drawing{1, 300, 200, std::vector<uint8_t>(300 * 200, 220)};
  for (int row = 10; row < 110; ++row) drawing.pixels[row * 200 + 30] = 60;
  const Image figure = as_figure(drawing, 28, 28, kMnistFigureSize);
  const auto at = [&](int row, int col) { return figure.pixels[row * 28 + col]; };
  EXPECT_GT(std::min({at(7, 14), at(14, 14), at(22, 14)}), 200);
  EXPECT_EQ(std::max({at(2, 14), at(26, 14), at(14, 10), at(14, 18)}), 0);
}

// A short, seeded run of what `make fuzz` does at length.
TEST(Parsers, TakeChangedInputsOrRefuseThem) {
  for (const auto& [name, parser] : parsers()) {
    std::mt19937 random(0);
    for (const std::string& valid : parser.valid_inputs) {
      ASSERT_NO_THROW(parser.parse(valid)) << name;
      for (int i = 0; i < 300; ++i) {
        std::string input = valid;
        const size_t at = random() % std::min<size_t>(input.size(), 900);
        const std::string pieces[]{"", std::string(1, static_cast<char>(random())),
                                   valid.substr(random() % valid.size(), 3)};
        input.replace(at, random() % 3, pieces[random() % 3]);
        try {
          parser.parse(input);
        } catch (const Error& error) {
          ASSERT_EQ(error.status, Status::bad_input) << name << ": " << error.what();
        }
      }
    }
  }
}

}  // namespace
}  // namespace ddp

#include "app/data/download.h"
#include "app/data/source.h"
#include "support/process.h"
#include "support/web_server.h"

namespace ddp {
namespace {

using namespace std::string_literals;
using testing::HasSubstr;

// As Python 2 wrote the official batches, for one image of the class 7.
std::string python_batch(const std::string& pixels) {
  return "\x80\2}q\1(U\6labelsq\2]q\3K\7aU\4dataq\4cnumpy.core.multiarray\n"
         "_reconstruct\nq\5cnumpy\nndarray\nq\6K\0\x85U\1b\x87Rq\7(K\1K\1M\0\x0c\x86"s +
         "cnumpy\ndtype\nq\x08U\2u1K\0K\1\x87Rq\x09"
         "(K\3U\1|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb\x89T\0\x0c\0\0"s +
         pixels + "tbu.";
}

class Cifar : public testing::Test {
 protected:
  Cifar() { write_cifar(folder_ / "data/cifar-10-batches-bin", data_); }

  DataSource source(const fs::path& data_dir) const {
    return {folder_ / data_dir, "cifar10", catalogue().at("cifar10"), {}, /*is_chosen=*/true};
  }

  std::string pack() const {
    return Process(words("tar -C data -cz cifar-10-batches-bin"), folder_.path()).wait().out;
  }

  void expect_data(const Splits& read) const {
    for (const auto& [a, b] :
         {std::pair(read.train, data_.train), std::pair(read.test, data_.test)}) {
      ASSERT_EQ(a.pixel_count(), b.pixel_count());
      EXPECT_EQ(a.channels, 3);
      EXPECT_TRUE(std::equal(a.pixels.get(), a.pixels.get() + a.pixel_count(), b.pixels.get()));
      EXPECT_TRUE(std::equal(a.labels.get(), a.labels.get() + a.count, b.labels.get()));
    }
  }

  Scratch folder_;
  const Splits data_{toy_cifar(11, 1), toy_cifar(3, 2)};
};

TEST_F(Cifar, IsReadFromItsFolderOrItsArchive) {
  fs::create_directory(folder_ / "packed");
  write_file(folder_ / "packed/cifar-10-binary.tar.gz", pack());
  for (const char* place :
       {"data", "data/cifar-10-batches-bin", "packed", "packed/cifar-10-binary.tar.gz"}) {
    SCOPED_TRACE(place);
    EXPECT_FALSE(source(place).needs_download());
    expect_data(source(place).load());
  }
}

TEST_F(Cifar, IsDownloadedAsItsArchive) {
  const WebServer mirror(always(http_response(200, pack())));
  CatalogueEntry entry = catalogue().at("cifar10");
  entry.mirrors = {mirror.url()};
  const auto fresh = [&] { return DataSource(folder_ / "new", "cifar10", entry); };
  EXPECT_THAT(refusal([&] { fresh().download(); }), HasSubstr("wrong checksum"));
  ASSERT_TRUE(fresh().needs_download());
  entry.files.begin()->second = hex_digest("md5", pack());
  fresh().download();
  EXPECT_FALSE(fresh().needs_download());
  EXPECT_THAT(mirror.requests(), testing::Each("GET /cifar-10-binary.tar.gz"s));
  expect_data(fresh().load());
}

TEST_F(Cifar, IsReadFromTorchvisionsPicklesButNoneThatIsCutOrRunsCode) {
  const std::string pixels(data_.test.pixels.get(), data_.test.pixels.get() + 3072);
  const std::string whole = python_batch(pixels);
  const fs::path place = folder_ / "torch/cifar-10-batches-py";
  fs::create_directories(place);
  for (const fs::path name : names_in(folder_ / "data/cifar-10-batches-bin"))
    write_file(place / name.stem(), whole);
  const Dataset train = source("torch").load().train;
  ASSERT_EQ(train.count, 5);
  EXPECT_EQ(train.labels.get()[4], 7);
  EXPECT_EQ(std::string(train.pixels.get() + 4 * 3072, train.pixels.get() + 5 * 3072), pixels);

  const auto refusal_of = [&](const std::string& bytes) {
    write_file(place / "data_batch_1", bytes);
    return refusal([&] { source("torch").load(); });
  };
  for (size_t size = 1; size < whole.size(); size += size < 200 ? 3 : 97) {
    EXPECT_THAT(refusal_of(whole.substr(0, size)), HasSubstr("data_batch_1 is a pickle"));
  }
  EXPECT_THAT(refusal_of("\x80\2cos\nsystem\nU\4true\x85R."), HasSubstr("no 'labels'"));
}

TEST_F(Cifar, ABadBatchIsNamed) {
  const fs::path file = folder_ / "data/cifar-10-batches-bin/data_batch_3.bin";
  for (const auto& [bytes, cause] :
       std::map<std::string, std::string>{{"", "is empty"},
                                          {"<html>", "is a web page"},
                                          {"\1\2", "is cut short"},
                                          {std::string(3073, 10), "has the label 10"}}) {
    write_file(file, bytes);
    EXPECT_THAT(refusal([&] { source("data").load(); }), HasSubstr("data_batch_3.bin " + cause));
  }
  fs::remove(file);
  EXPECT_FALSE(source("data").needs_download());
  EXPECT_THAT(refusal([&] { source("data").load(); }), HasSubstr("has no data_batch_3"));
  for (const std::string& archive : {pack(), pack().substr(0, 999), gzip(std::string(999, 'x'))}) {
    write_file(folder_ / "archive.tar", archive);
    EXPECT_THAT(refusal([&] { source("archive.tar").load(); }),
                testing::ContainsRegex("archive.tar(/cifar-10-batches-bin has no| is)"));
  }
}

}  // namespace
}  // namespace ddp

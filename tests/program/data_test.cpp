// The user's data, or a clear refusal, as the program gives them.
#include "fuzz/packing.h"
#include "support/program.h"
#include "support/web_server.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

class DataDir : public ProgramTest {
 protected:
  void put(const fs::path& name, const std::string& bytes) const {
    fs::create_directories((folder_ / name).parent_path());
    write_file(folder_ / name, bytes);
  }

  // Of 2x2, in 16 bits.
  static std::string deep_image(int value) {
    return fmt::format("P2 2 2 65535 {0} {0} {0} {0}\n", value);
  }
};

TEST_F(DataDir, IsNeverReplacedByADownload) {
  const WebServer mirror(always(http_response(404, "")));
  const Words start{"no_proxy=127.0.0.1"};
  const auto error_of = [&](const char* flags) {
    const Outcome outcome = run(words(flags) + Words{"--mirror", mirror.url()}, start);
    EXPECT_EQ(outcome.status, 2) << outcome;
    return outcome.err;
  };
  put("mine/scans.h5", "x");
  EXPECT_THAT(error_of("--data_dir mine"),
              AllOf(HasSubstr("mine holds scans.h5"), HasSubstr("--dataset mnist")));
  EXPECT_THAT(mirror.requests(), IsEmpty());
  EXPECT_EQ(names_in(folder_ / "mine"), Words{"scans.h5"});

  EXPECT_THAT(error_of("--data_dir mine --dataset mnist"),
              AllOf(HasSubstr("warning: mine/scans.h5 is not used"), HasSubstr("404")));
  EXPECT_THAT(error_of("--data_dir phtoos"),
              HasSubstr("warning: the --data_dir phtoos does not exist"));
  EXPECT_THAT(error_of("--data_dir new --dataset mnist"), Not(HasSubstr("warning")));
}

TEST_F(DataDir, PredictKeepsTheScaleAndPrintsNamesSafely) {
  for (int i = 0; i < 10; ++i) {
    put(fmt::format("scans/dim\n\x1b[2J/{}.pgm", i), deep_image(200));
    put(fmt::format("scans/bright/{}.pgm", i), deep_image(4000));
  }
  train("run", words("--data_dir scans --lr 0.5 --epochs 5"));
  put("a\nb.pgm", deep_image(200));
  put("c.pgm", deep_image(4000));
  const Words predict = words("predict --checkpoint run/model.safetensors");
  const Outcome outcome = run(predict + Words{"a\nb.pgm", "c.pgm"});
  EXPECT_THAT(outcome.out,
              AllOf(HasSubstr("a\\nb.pgm: dim\\n\\x1b[2J ("), HasSubstr("c.pgm: bright (")));
  EXPECT_EQ(occurrences(outcome.out, "\n"), 2);
  EXPECT_THAT(one_error({run(predict + Words{"no\x1b.png", "c.pgm", "none.png"})}, 2),
              AllOf(HasSubstr("no\\x1b.png"), HasSubstr("none.png")));
}

TEST_F(DataDir, TwoRanksHoldItOnceAndSeeAllOfIt) {
  constexpr int kImages = 4000;
  for (const std::string split : {"train", "val", "test"}) {
    const int count = split == "train" ? kImages : 2;
    put("big/x_" + split + ".npy",
        npy_of("|u1", fmt::format("{}, 160, 160", count), std::string(size_t{25600} * count, 7)));
    put("big/y_" + split + ".npy", npy_of("|u1", fmt::format("{},", count), std::string(count, 1)));
  }
  const Words load = words("--data_dir big --max-steps 1 --overwrite");
  const Outcome one = run(load, mpiexec(1));
  const Outcome two = run(load, mpiexec(2));
  ASSERT_EQ(two.status, 0) << two;
  EXPECT_THAT(two.err,
              HasSubstr("4000 training and 2 test images of 160x160, and 2 for validation"));
  EXPECT_GT(one.peak_bytes, 25600 * kImages);
  EXPECT_LT(two.peak_bytes, one.peak_bytes + 25600 * kImages / 4);
}

TEST_F(DataDir, WhatCannotFitIsRefusedUnderAMemoryCap) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "AddressSanitizer needs more addresses than the cap";
#endif
  using namespace std::string_literals;
  const std::string huge = "GIF89a\xff\x3f\xff\x3f\0\0\0,\0\0\0\0\1\0\1\0\0\2\2\x44\1\0;"s;
  put("huge.zip", archive_of({{"cat/1.jpg", huge}, {"dog/1.jpg", huge}}, ".zip"));
  EXPECT_THAT(one_error({run(words("--data_dir huge.zip"), words("prlimit --as=900000000"))}, 2),
              HasSubstr("dog/1.jpg: its 16383x16383 pixels would take more than half"));
}

}  // namespace
}  // namespace ddp

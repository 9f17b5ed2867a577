#include "app/util/wording.h"

#include <gmock/gmock.h>

namespace ddp {
namespace {

TEST(Wording, AdviceIsPlainUntilAProgramRewordsIt) {
  const Error error = bad_input("too large.").with(advice::kSmallerBatch);
  EXPECT_STREQ(error.what(), "too large. Use a smaller batch.");
  EXPECT_STREQ(Wording().apply(error).what(), error.what());

  const Error worded = flag_wording().apply(error);
  EXPECT_STREQ(worded.what(), "too large. Lower --batch_size.");
  EXPECT_EQ(worded.status, Status::bad_input);
  EXPECT_EQ(worded.advice, advice::kSmallerBatch.plain);
  EXPECT_STREQ(Wording().apply(worded).what(), worded.what());
}

TEST(Wording, LeavesTheUsersTextAlone) {
  const std::string name = "{0} {} Use a smaller batch.";
  EXPECT_EQ(flag_wording().apply(failure("cannot read {}", name)).what(), "cannot read " + name);
  EXPECT_EQ(flag_wording().apply(failure("{}", name).with(advice::kOrRunAlone, name)).what(),
            name + " " + name + ", or run alone with --launcher none.");
}

}  // namespace
}  // namespace ddp

#include "cli/options.h"

#include "support/process.h"

namespace ddp {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(Options, DefaultsAreTheTutorials) {
  const Options options = parse_options({});
  EXPECT_EQ(options.command, Command::train);
  EXPECT_EQ(options.data_dir, "./data");
  EXPECT_THAT(options.recipe,
              testing::FieldsAre("sgd", 0.001, 0, 0, 64, 0, 10, 0, 0, true, "fp32"));
  EXPECT_EQ(options.description.model, "linear");
}

TEST(Options, TakeDashesUnderscoresAndAliases) {
  const Options options = parse_options({"--batch_size", "010", "--data-path=my_data", "--opt",
                                         "adam", "--weight_decay=1e-2", "--hidden", "30, 20",
                                         "--no_shuffle", "--lr", "1", "--lr", ".5"});
  EXPECT_THAT(options.recipe,
              testing::FieldsAre("adam", 0.5, 0, 0.01, 10, 0, 10, 0, 0, false, "fp32"));
  EXPECT_EQ(options.data_dir, "my_data");
  EXPECT_THAT(options.description.hidden, ElementsAre(30, 20));
}

TEST(Options, LaunchHandsOnWhatFollowsTwoDashes) {
  const Options options =
      parse_options({"launch", "--nproc_per_node=gpu", "--", "eval", "--checkpoint", "--a_b"});
  EXPECT_EQ(options.launch.ranks_per_node, 0);
  EXPECT_THAT(options.launch.flags, ElementsAre("eval", "--checkpoint", "--a_b"));
  EXPECT_THAT(refusal([] {
                parse_options({"launch", "--lr", "1"});
              }),
              HasSubstr("after two dashes"));
  EXPECT_THAT(refusal([] { parse_options({"launch", "--", "--lr", "x"}); }), HasSubstr("'x'"));
  EXPECT_THAT(refusal([] {
                parse_options({"launch", "--nproc-per-node", "0"});
              }),
              HasSubstr("or gpu"));
  EXPECT_THAT(refusal([] { parse_options({"--nnodes", "2"}); }), HasSubstr("is for launch"));
}

TEST(Options, BadOnesStillSayWhereToMeet) {
  const Options options = parse_meeting_flags({"--lr", "x", "--port=5", "--launcher", "env", "-?"});
  EXPECT_EQ(options.meeting.port, 5);
  EXPECT_EQ(options.launcher, "env");
}

TEST(Options, MaxStepsAloneIsTheOnlyLimit) {
  EXPECT_EQ(parse_options({"--max-steps", "5"}).recipe.epochs, 0);
  EXPECT_EQ(parse_options({"--max-steps", "5", "--epochs", "2"}).recipe.epochs, 2);
}

TEST(Options, FlagsGoBeforeOrAfterTheCommand) {
  const Options options = parse_options({"--mirror", "a", "download", "--mirror", "b"});
  EXPECT_EQ(options.command, Command::download);
  EXPECT_THAT(options.mirrors, ElementsAre("a", "b"));
  EXPECT_THAT(parse_options({"eval", "--help"}).help, HasSubstr("--checkpoint"));
}

TEST(Options, ABadValueIsNamed) {
  for (const auto& bad :
       std::map<Words, std::string>{{{"--epochs", "0"}, "--epochs: '0' is not a whole number"},
                                    {{"--batch_size", "1.5"}, "'1.5' is not a whole number"},
                                    {{"--batch_size", "99999999999"}, "--batch-size"},
                                    {{"--seed", "-1"}, "--seed"},
                                    {{"--lr", "nan"}, "'nan' is not a number"},
                                    {{"--lr", "0,1"}, "'0,1' is not a number"},
                                    {{"--std", "0"}, "--std"},
                                    {{"--hidden", "8,,4"}, "--hidden"},
                                    {{"--hidden", ""}, "--hidden"},
                                    {{"--model", "gpt"}, "{linear,mlp}"},
                                    {{"--output-dir", ""}, "empty"},
                                    {{"--epoch", "3"}, "--epoch is no flag"},
                                    {{"download", "--epoch", "3"}, "--epoch is no flag"},
                                    {{"predict"}, "predict is no flag or command"},
                                    {{"--opt", "adam", "--momentum", ".9"}, "is for sgd"},
                                    {{"eval"}, "--checkpoint"},
                                    {{"--checkpoint", "f"}, "use --init"}}) {
    EXPECT_THAT(refusal([&] { parse_options(bad.first); }), HasSubstr(bad.second));
  }
}

}  // namespace
}  // namespace ddp

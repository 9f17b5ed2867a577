// Nothing that a run did not write is replaced or hidden without --overwrite.
#include "support/photos.h"
#include "support/program.h"
#include "support/toy_text.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

class UsersFiles : public ProgramTest {
 protected:
  // Each way into a folder refuses it, and leaves it as it was.
  void expect_kept(const Members& files, const std::vector<Words>& starts) const {
    for (const Words& flags : starts) {
      fs::remove_all(folder_ / "mine");
      write_members(folder_ / "mine", files);
      EXPECT_THAT(one_error({run(flags + words("--output-dir mine"))}, 2), HasSubstr("--overwrite"))
          << files[0].first << " with " << testing::PrintToString(flags);
      EXPECT_EQ(names_in(folder_ / "mine").size(), files.size());
      for (const auto& [name, content] : files)
        EXPECT_EQ(read_file(folder_ / "mine" / name), content);
    }
  }
};

TEST_F(UsersFiles, StayInAnOutputFolder) {
  const std::string weights = encode_safetensors({lazily(train("run", words("--epochs 1"))), {}});
  const std::vector<Words> starts{{},
                                  words("--resume auto"),
                                  words("--resume run/checkpoint-2.safetensors"),
                                  words("--load run")};
  expect_kept({{"recipe.toml", "lr = 0.1\n"}}, starts);
  expect_kept({{"recipe.toml", read_file(folder_ / "run/recipe.toml") + "# My notes.\n"}}, starts);
  expect_kept({{"recipe.toml", read_file(DDP_TESTS_DIR "/version-1/0.3.0/recipe.toml")}}, starts);
  expect_kept({{"report.html", "<p>Mine"}}, starts);
  expect_kept({{"metrics.jsonl", "{}\n"}}, starts);
  expect_kept({{"best.safetensors", weights}}, starts);
  expect_kept({{"pytorch_model.bin", "weights"}, {"config.json", "{}"}}, starts);
  EXPECT_THAT(
      run(words("--epochs 1 --overwrite --output-dir mine")),
      testing::FieldsAre(0, testing::_, HasSubstr("config.json will not describe"), testing::_));
  EXPECT_EQ(read_file(folder_ / "mine/pytorch_model.bin"), "weights");
}

TEST_F(UsersFiles, StayWhenARunOfTextResumesIntoTheirFolder) {
  write_members(folder_.path(), {{"vocab.txt", toy_vocabulary()}, {"text.txt", toy_text(30)}});
  const Words bert = words(
      "--model bert --num-layers 1 --hidden-size 8 --num-attention-heads 2 --seq-length 16 "
      "--data-path text.txt --vocab-file vocab.txt --batch_size 2 --train-iters 1");
  train("run", bert);
  for (const char* name : {"config.json", "tokenizer.json", "vocab.txt"}) {
    expect_kept({{name, "{}"}}, {bert, bert + words("--load run"),
                                 bert + words("--resume run/checkpoint-1.safetensors")});
  }
}

TEST_F(UsersFiles, AResumeLeavesARecipeThatWasEdited) {
  train("run", words("--epochs 1"));
  const std::string edited = "# Try more.\n" + read_file(folder_ / "run/recipe.toml");
  write_file(folder_ / "run/recipe.toml", edited);
  train("run", words("--resume auto --epochs 2"));
  EXPECT_EQ(read_file(folder_ / "run/recipe.toml"), edited);
}

TEST_F(UsersFiles, ATraceReplacesNoFile) {
  write_file(folder_ / "notes.json", "mine");
  EXPECT_THAT(one_error({run(words("--trace notes.json"))}, 2), HasSubstr("--overwrite"));
  EXPECT_EQ(read_file(folder_ / "notes.json"), "mine");
  EXPECT_THAT(one_error({run(words("--output-dir run --trace run/metrics.jsonl"))}, 2),
              HasSubstr("is a file of the run"));
  for (const char* output : {"first", "second"}) train(output, words("--trace trace.json"));
}

TEST_F(UsersFiles, HoldNoPassword) {
  const Outcome outcome =
      run(words("--epochs 1 --output-dir run --mirror http://me:hunter2@127.0.0.1:1/"));
  ASSERT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.err, Not(HasSubstr("hunter2")));
  for (const std::string& name : names_in(folder_ / "run"))
    EXPECT_THAT(read_file(folder_ / "run" / name), Not(HasSubstr("hunter2"))) << name;
  EXPECT_THAT(read_file(folder_ / "run/report.html"), HasSubstr("127.0.0.1:1"));
  EXPECT_THAT(one_error({run({"--mirror", "http://me:a hunter2@127.0.0.1:1/"})}, 2),
              Not(HasSubstr("hunter2")));
  EXPECT_THAT(one_error({run(words("--mirorr=http://me:hunter2@127.0.0.1:1/"))}, 2),
              Not(HasSubstr("hunter2")));
}

TEST_F(UsersFiles, LoadPassesOverADamagedCheckpoint) {
  const Tensors unbroken = train("run", words("--epochs 2"));
  fs::resize_file(folder_ / "run/checkpoint-4.safetensors", 100);
  const Outcome outcome = run(words("--load run --save next"));
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("warning"), HasSubstr("from run/checkpoint-2")));
  EXPECT_EQ(read_tensors(folder_ / "next/model.safetensors"), unbroken);
}

}  // namespace
}  // namespace ddp

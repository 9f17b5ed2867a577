// `ddp_mnist check` on CPUs.
#include "engine/core/stopwatch.h"
#include "engine/dist/cores.h"
#include "engine/launch/host.h"
#include "support/photos.h"
#include "support/program.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

using Check = PlainSrunTest;

TEST_F(Check, ReportsEveryRankLinkAndSizeAndLeavesNothingBehind) {
  write_file(folder_ / "data/nccl.conf", "NCCL_ALGO=Tree\n# NCCL_NET=no\nNCCL_PROTO=LL\n");
  program_ = Words{"NCCL_CONF_FILE=data/nccl.conf", "NCCL_ALGO=Ring"} + program_;
  const Words flags{"check", "--json", "--min-bandwidth", "1e-6", "--output-dir", "new/run"};
  const std::vector<Outcome> ranks = run_ranks({flags, flags, flags + Words{"--data_dir", "none"}});
  ASSERT_EQ(ranks[0].status, 0) << ranks[0];
  EXPECT_THAT(names_in(folder_.path()), ElementsAre("data"));

  const auto report = nlohmann::json::parse(ranks[0].out);
  EXPECT_EQ(report["ok"], true);
  const auto& last = report["ranks"][2];
  EXPECT_EQ(last["host"], host_name());
  EXPECT_EQ(last["local_rank"], 2);
  EXPECT_EQ(last["data"], "absent");
  EXPECT_THAT(last["libraries"], HasSubstr("MPICH "));
  EXPECT_THAT(last["nccl_settings"], AllOf(HasSubstr("NCCL_ALGO=Ring"), HasSubstr("NCCL_PROTO=LL"),
                                           testing::Not(HasSubstr("NCCL_NET=no"))));
  EXPECT_THAT(report["warnings"][0], HasSubstr("mnist is absent"));
  ASSERT_EQ(report["links"].size(), 3);
  EXPECT_EQ(report["links"][2]["to"], 0);
  for (const auto& link : report["links"]) {
    EXPECT_GE(link["bandwidth"], report["slowest_link"]["bandwidth"]);
  }
  ASSERT_GE(report["all_reduce"].size(), 4);
  for (const auto& speed : report["all_reduce"]) {
    const double rate = speed["bytes"].get<double>() / speed["seconds"].get<double>() / 1e9;
    EXPECT_NEAR(speed["bus_bandwidth"].get<double>() / rate, 4.0 / 3, 1e-9);
  }
}

TEST_F(Check, FindsAllItsCpusThoughOpenMpBindsThreads) {
  for (const char* setting : {"OMP_PROC_BIND=true", "OMP_PLACES=cores"}) {
    const Outcome outcome = run({"check", "--json"}, {setting});
    EXPECT_EQ(nlohmann::json::parse(outcome.out)["ranks"][0]["cpus"], allowed_cpus()) << setting;
  }
}

TEST_F(Check, ListsEveryFailureWithItsFix) {
  fs::copy(folder_ / "data", folder_ / "bad");
  write_file(folder_ / "bad/t10k-labels-idx1-ubyte.gz", "<html>");
  write_dataset(folder_ / "other", {toy_dataset(9, 4, 8, 5, 3), toy_dataset(9, 4, 8, 5, 2)});
  const Words flags{"check", "--min-bandwidth", "1e6", "--output-dir", "/proc/run"};
  const std::vector<Outcome> ranks =
      run_ranks({flags, flags + Words{"--data_dir", "bad"}, flags + Words{"--data_dir", "other"}});
  for (const Outcome& rank : ranks) EXPECT_EQ(rank.status, 1) << rank;
  EXPECT_THAT(ranks[0].out, AllOf(HasSubstr("slowest rank: "), HasSubstr("slowest link: "),
                                  HasSubstr("unreadable"), HasSubstr("check FAILED")));
  EXPECT_THAT(ranks[0].err,
              AllOf(HasSubstr("on rank 1: bad/t10k-labels"), HasSubstr("Copy the same files"),
                    HasSubstr("another folder with --output-dir"),
                    HasSubstr("below --min-bandwidth 1000000"), HasSubstr("UCX_NET_DEVICES")));
}

TEST_F(Check, FindsAnMpiThatChangesWhatItCarries) {
  fs::copy(DDP_FAULTY_MPI, folder_ / "faulty.so");  // LD_PRELOAD takes no path with a space
  program_ = Words{"LD_PRELOAD=./faulty.so"} + program_;
  const std::vector<Outcome> ranks = run_ranks({{"check"}, {"check"}});
  EXPECT_EQ(ranks[1].status, 1);
  EXPECT_THAT(ranks[0].err,
              AllOf(HasSubstr("arrived changed"), HasSubstr("MPI all-reduced 16384 bytes")));
}

TEST_F(Check, PassesOnlyAJobThatCanStart) {
  train("run", words("--epochs 1"));
  write_file(folder_ / "text.txt", "a b.\n");
  for (const auto& [flags, cause] : std::map<std::string, std::string>{
           {"--init none.safetensors", "none.safetensors"},
           {"--teacher-model-file none.safetensors --data_dir absent --dataset mnist", "none.safe"},
           {"--model bert --data-path text.txt --vocab-file none.txt", "none.txt"},
           {"--no-sync --shard-optimizer", "Leave --no-sync out"},
           {"--model mlp --hidden 1000000,1000000", "this needs"},
           {"--trace data", "no plain file"},
           {"--freeze nothing", "names no parameter"},
           {"--output-dir run", "already holds a run"},
           {"--output-dir run --resume auto --lr 5", "cannot change --lr"}}) {
    const Outcome outcome = run(words("check " + flags));
    EXPECT_THAT(one_error({outcome}, 1), HasSubstr(cause));
    EXPECT_THAT(outcome.out, HasSubstr("check FAILED")) << flags;
  }
}

TEST_F(Check, TellsThatTheDataIsAbsentWhereTheJobFailsEarlier) {
  for (const std::string flag : {"--init", "--resume"}) {
    const Outcome outcome = run(words("check --json --data_dir nowhere " + flag + " none.pt"));
    EXPECT_EQ(outcome.status, 1) << outcome;
    EXPECT_THAT(outcome.out, HasSubstr(R"("data":"absent")")) << flag;
  }
}

TEST_F(Check, WarnsThatItListsNoOperations) {
  EXPECT_THAT(run(words("check --print-ops")).err, HasSubstr("--print-ops has no effect in check"));
}

TEST_F(Check, StepsTheUsersModelAndWritesNothing) {
  write_members(folder_ / "photos", toy_photos("", 20));
  train("run", words("--data_dir photos --model cnn --image-size 8 --epochs 1"));
  const Words files = names_in(folder_ / "run");
  for (const std::string flags : {"--init run/model.safetensors --trace t.json --dump-batches 1",
                                  "--resume auto --output-dir run --epochs 2"}) {
    const Outcome outcome = run(words("check --data_dir photos " + flags));
    EXPECT_EQ(outcome.status, 0) << outcome;
    EXPECT_THAT(outcome.err, HasSubstr("model: cnn with"));
  }
  EXPECT_THAT(names_in(folder_.path()), ElementsAre("data", "photos", "run"));
  EXPECT_EQ(names_in(folder_ / "run"), files);
}

TEST_F(Check, RepeatsForAsLongAsAsked) {
  const Stopwatch stopwatch;
  const Outcome outcome = run({"check", "--seconds", "1.5"});
  EXPECT_GE(stopwatch.seconds(), 1.5);
  EXPECT_EQ(outcome.status, 0) << outcome;
  EXPECT_THAT(outcome.out, HasSubstr("check passed: 1 rank"));
}

}  // namespace
}  // namespace ddp

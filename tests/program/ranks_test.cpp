// Several processes on this machine.
#include "build_info.h"
#include "support/program.h"
#include "support/web_server.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

using Ranks = ProgramTest;
using PlainSrun = PlainSrunTest;

TEST_F(Ranks, AnyNumberTrainsTheSameModel) {
  // 103 samples in 17s end in a global batch of one, and 41 test samples divide among no ranks.
  for (const Words& model :
       {Words{"--model", "linear", "--lr", "0.1"}, words("--model mlp --lr 0.1"),
        Words{"--model", "mlp", "--lr", "0.03", "--momentum", "0.9"}}) {
    const Words flags = model + Words{"--global-batch-size", "17", "--epochs", "2", "--overwrite"};
    const Tensors alone = train("alone", flags + Words{"--reference"});
    const nlohmann::json expected = metrics("alone").back();
    for (const auto& [ranks, more] : std::vector<std::pair<int, Words>>{{1, {}},
                                                                        {1, {"--batch_size", "5"}},
                                                                        {2, {}},
                                                                        {2, {"--reference"}},
                                                                        {3, {"--batch_size", "5"}},
                                                                        {5, {}}}) {
      SCOPED_TRACE(fmt::format("{} ranks, {}", ranks, flags + more));
      EXPECT_LE(largest_difference(train("run", flags + more, mpiexec(ranks)), alone), 1e-6);
      const nlohmann::json last = metrics("run").back();
      EXPECT_EQ(last["world_size"], ranks);
      EXPECT_EQ(last["step"], 14);
      EXPECT_EQ(last["test_accuracy"], expected["test_accuracy"]);
      EXPECT_NEAR(last["test_loss"], expected["test_loss"], 1e-6);
      EXPECT_NEAR(last["train_loss"], expected["train_loss"], 1e-6);
    }
  }
}

TEST_F(Ranks, AveragingEqualWeightsChangesNoBit) {
  const Words flags = words("--model mlp --lr 0 --epochs 1");
  EXPECT_EQ(train("three", flags, mpiexec(3)), train("one", flags));
}

TEST_F(Ranks, DriftApartWithoutTheAllReduce) {
  const auto drift = [this](const std::string& flags, int ranks) {
    const std::string line =
        run(words("--no-sync --epochs 1 --batch_size 5 " + flags), mpiexec(ranks)).out;
    return std::stod(line.substr(line.find("Drift: ") + 7));
  };
  EXPECT_GT(drift("--lr 0.1", 2), 0.01);
  EXPECT_EQ(drift("--lr 0.1", 1), 0);
  EXPECT_EQ(drift("--lr 0 --output-dir apart", 2), 0);
  train("together", words("--lr 0 --epochs 1 --batch_size 5"), mpiexec(2));
  EXPECT_EQ(metrics("apart")[0]["train_loss"], metrics("together")[0]["train_loss"]);
}

TEST_F(Ranks, MayOutnumberTheSamples) {
  write_dataset(folder_ / "data", {toy_dataset(2, 4, 8, 2, 1), toy_dataset(1, 4, 8, 2, 2)});
  EXPECT_LE(largest_difference(train("three", {}, mpiexec(3)), train("one", {})), 1e-6);
  EXPECT_NEAR(metrics("three").back()["test_loss"], metrics("one").back()["test_loss"], 1e-6);
}

TEST_F(Ranks, AllReduceMoreGradientsThanTheirSharedMemoryHolds) {
  const Words flags{"--model",     "mlp", "--hidden", "900,700", "--global-batch-size", "8",
                    "--max-steps", "2",   "--lr",     "0.1",     "--momentum",          "0.9"};
  EXPECT_LE(largest_difference(train("three", flags, mpiexec(3)), train("one", flags)), 1e-6);
}

TEST_F(PlainSrun, FormsOneWorldInWhichRankZeroAloneSpeaks) {
  const std::vector<Outcome> ranks = run_ranks({{"--output-dir", "zero", "--batch_size", "8"},
                                                {"--output-dir", "one", "--batch_size", "8"}});
  EXPECT_EQ(ranks[0].status, 0) << ranks[0];
  EXPECT_THAT(ranks[0].err, AllOf(HasSubstr("rank 0 of 2: host"), HasSubstr("rank 1 of 2: host"),
                                  HasSubstr("global batch 16, 7 steps"),
                                  HasSubstr("--global-batch-size 8 would give")));
  EXPECT_THAT(ranks[1], testing::FieldsAre(0, "", "", testing::_));
  EXPECT_THAT(names_in(folder_.path()), ElementsAre("data", "zero"));
  EXPECT_EQ(read_tensors(folder_ / "zero/model.safetensors"),
            train("mpiexec", {"--batch_size", "8"}, mpiexec(2)));
}

TEST_F(PlainSrun, RanksWithUnequalThreadsCutALargeBatchAlike) {
  write_dataset(folder_ / "data", {toy_dataset(2000, 4, 8, 3, 1), toy_dataset(41, 4, 8, 3, 2)});
  for (const std::string batch : {"300", "700"}) {  // whole for two threads, and in micro-batches
    const Words flags = words("--model mlp --lr 0.1 --epochs 1 --overwrite --batch_size " + batch);
    const Words first = flags + words("--output-dir run --threads 1");
    const Outcome root = run_ranks({first, flags + words("--threads 2")})[0];
    ASSERT_EQ(root.status, 0) << root;
    EXPECT_LE(largest_difference(read_tensors(folder_ / "run/model.safetensors"),
                                 train("plain", flags + Words{"--reference"}, mpiexec(2))),
              1e-6);
  }
}

TEST_F(PlainSrun, ABadFileOnOneRankStopsAllWithOneMessage) {
  fs::copy(folder_ / "data", folder_ / "bad");
  const fs::path file = folder_ / "bad/train-images-idx3-ubyte.gz";
  const Words bad{"--data_dir", "bad"};
  fs::resize_file(file, 500);
  EXPECT_THAT(one_error(run_ranks({bad, bad, bad}), 2),
              HasSubstr("bad/train-images-idx3-ubyte.gz is a gzip file that is cut short"));
  write_file(file, "<html>");
  EXPECT_THAT(one_error(run_ranks({{}, {}, bad}), 2), AllOf(HasSubstr("rank 2"), HasSubstr("web")));
  fs::remove(file);
  EXPECT_THAT(one_error(run_ranks({{}, bad}), 2), HasSubstr("train-images-idx3-ubyte is missing"));
}

TEST_F(PlainSrun, BadFlagsGetOneMessage) {
  const Words bad{"--epochs", "many"};
  EXPECT_THAT(one_error(run_ranks({bad, bad}), 2), HasSubstr("'many'"));
  EXPECT_THAT(one_error(run_ranks({{}, bad}), 2), HasSubstr("on rank 1: --epochs"));
}

TEST_F(PlainSrun, RanksThatDifferDoNotTrain) {
  EXPECT_THAT(one_error(run_ranks({{}, {"--lr", "0.5"}}), 2),
              HasSubstr("has --lr 0.5 where rank 0 has --lr 0.001."));
  for (const Words& one : {Words{"--reference"}, Words{"--checkpoint-every", "1"},
                           Words{"--init", "f"}, Words{"--device", "cpu"}, Words{"check"}}) {
    EXPECT_THAT(one_error(run_ranks({{}, one}), 2), HasSubstr(one[0]));
  }
  write_dataset(folder_ / "other", {toy_dataset(103, 4, 8, 5, 3), toy_dataset(41, 4, 8, 5, 2)});
  EXPECT_THAT(one_error(run_ranks({{}, {"--data_dir", "other"}}), 2), HasSubstr("crc32"));
}

TEST_F(PlainSrun, RanksOfTwoVersionsDoNotTrain) {
  std::string program = read_file(DDP_PROGRAM);
  const std::string own = kVersion + std::string(1, '\0');
  for (size_t at = 0; (at = program.find(own, at)) != std::string::npos;) program[at] = '9';
  write_file(folder_ / "other", program);
  fs::permissions(folder_ / "other", fs::perms::owner_all);
  Process other(task_variables(0, 1, 2) + Words{"./other"}, folder_.path());
  const Outcome first = run({}, task_variables(0, 0, 2));
  EXPECT_THAT(
      one_error({first, other.wait()}, 2),
      HasSubstr(fmt::format("version 9{} where rank 0 has version {}", kVersion + 1, kVersion)));
}

TEST_F(PlainSrun, OneRankTriesTheDownloadAndAllHearOfItsFailure) {
  const WebServer mirror(always(http_response(403, "")));
  const Words flags{"--data_dir", "new data", "--mirror", mirror.url()};
  EXPECT_THAT(one_error(run_ranks({flags, flags, flags}), 2),
              AllOf(HasSubstr("cannot download mnist"), HasSubstr("403"),
                    HasSubstr("ddp_mnist download --dataset mnist --data_dir 'new data'")));
  EXPECT_THAT(mirror.requests(), ElementsAre("GET /train-images-idx3-ubyte.gz"));
  EXPECT_THAT(names_in(folder_ / "new data/mnist"), IsEmpty());
}

TEST_F(PlainSrun, NanStopsEveryRank) {
  const Words flags{"--lr", "1e38", "--model", "mlp", "--batch_size", "4"};
  EXPECT_THAT(one_error(run_ranks({flags, flags}), 1), HasSubstr("the loss became NaN"));
}

TEST_F(PlainSrun, AnotherMpisLauncherNeverTrainsSeparateModels) {
  EXPECT_THAT(one_error({run({}, {"OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_RANK=0"})}, 2),
              HasSubstr("the launcher started 2 ranks, but MPI sees 1"));
}

}  // namespace
}  // namespace ddp

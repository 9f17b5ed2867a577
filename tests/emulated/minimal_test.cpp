// cuda/minimal.cu, on the emulator. system/minimal_test.cpp holds it to PyTorch.
#include "engine/core/safetensors.h"
#include "support/program.h"

namespace ddp {
namespace {

using testing::HasSubstr;

class Minimal : public ProgramTest {
 protected:
  Outcome minimal(const std::string& flags, int ranks = 1, const Words& variables = {}) const {
    return Process(Words{"env", "-u", "CUDA_VISIBLE_DEVICES"} + variables + mpiexec(ranks) +
                       Words{DDP_EMULATED_MINIMAL} + words(flags),
                   folder_.path())
        .wait();
  }

  Tensors weights(const std::string& flags, int ranks) const {
    const Outcome outcome = minimal(flags, ranks);
    EXPECT_EQ(outcome.status, 0) << outcome;
    return read_tensors(folder_ / "model.safetensors");
  }

  void expect_one_line(const std::string& flags, const std::string& cause) const {
    for (const int ranks : {1, 3}) {
      EXPECT_THAT(
          minimal(flags, ranks),
          testing::FieldsAre(
              2, "", testing::AllOf(testing::MatchesRegex("error: [^\n]*\n"), HasSubstr(cause)),
              testing::_));
    }
  }

  std::string plain_images() const {
    return Process({"gzip", "-dc", images_.string() + ".gz"}, ".").wait().out;
  }

  const fs::path images_ = folder_ / "data/train-images-idx3-ubyte";
};

TEST_F(Minimal, IsShortAndStandsAlone) {
  const std::string text = read_file(DDP_TESTS_DIR "/../cuda/minimal.cu");
  EXPECT_LE(occurrences(text, "\n"), 300);
  EXPECT_EQ(occurrences(text, "#include \""), 0);
}

TEST_F(Minimal, TrainsAlikeWhereTheEnvironmentAsksNcclNotToBlock) {
  const Outcome outcome = minimal("--epochs 1", 2, {"NCCL_COMM_BLOCKING=0"});
  ASSERT_EQ(outcome.status, 0) << outcome;
  const Tensors trained = read_tensors(folder_ / "model.safetensors");
  EXPECT_EQ(trained, weights("--epochs 1", 2));
}

// Of 103 samples, the last global batch has 1, 7 or all, so some ranks get none or fewer.
TEST_F(Minimal, TrainsAsTheProductDoes) {
  for (const auto& [ranks, batch] : {std::pair(1, 17), {3, 17}, {3, 4}, {2, INT_MAX / 2}}) {
    const std::string flags = fmt::format("--no-shuffle --epochs 2 --batch_size {}", batch);
    SCOPED_TRACE(flags);
    const Tensors trained = weights(flags, ranks);
    Tensors zeros = trained;
    for (auto& [name, tensor] : zeros) std::ranges::fill(tensor.values, 0);
    write_file(folder_ / "zeros", encode_safetensors({lazily(zeros), {}}));
    const Words same = words(
        fmt::format("--no-shuffle --epochs 2 --batch_size {} --init zeros --device cpu --overwrite",
                    std::min(103, ranks * batch)));
    EXPECT_LE(largest_difference(trained, train("product", same)), 1e-7);
    EXPECT_GE(largest_difference(trained, zeros), 1e-4);
    EXPECT_EQ(minimal(flags, ranks).out,
              fmt::format("Epoch 0, Loss: {:.4f}\nEpoch 1, Loss: {:.4f}\n",
                          metrics("product")[0]["train_loss"].get<double>(),
                          metrics("product")[1]["train_loss"].get<double>()));
  }
}

TEST_F(Minimal, ShufflesAlikeOnAnyRanksAndReadsPlainFilesToo) {
  const Tensors alone = weights("--batch_size 12", 1);
  EXPECT_GT(largest_difference(weights("--batch_size 12 --no-shuffle", 1), alone), 1e-6);
  write_file(images_, plain_images());
  fs::remove(images_.string() + ".gz");
  EXPECT_LE(largest_difference(weights("--batch_size 4", 3), alone), 1e-7);
}

TEST_F(Minimal, ABadFileGetsOneLine) {
  expect_one_line("--data_dir nowhere", "cannot open nowhere/train-images-idx3-ubyte");
  const std::string whole = plain_images();
  const std::string packed = gzip(whole);
  for (const auto& [bytes, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "idx3-ubyte is cut short"},
           {whole.substr(0, 10), "idx3-ubyte is cut short"},
           {whole.substr(0, whole.size() - 1), "idx3-ubyte is cut short"},
           {packed.substr(0, packed.size() - 3), "idx3-ubyte is cut short"},
           {whole + "\n", "too long"},
           {"<html>Not found on this server</html>", "wrong header"},
           {idx_file({103}, std::string(103, 0)), "wrong header"},
           {idx_file({0, 4, 8}, ""), "wrong header"},
           {idx_file({1U << 31, 1U << 31, 4}, ""), "limit"},
           {idx_file({1, 1, 1}, "x"), "counts of images and labels differ"}}) {
    write_file(images_, bytes);
    expect_one_line("", cause);
  }
  EXPECT_FALSE(fs::exists(folder_ / "model.safetensors"));
}

TEST_F(Minimal, ABadFlagGetsOneLine) {
  for (const char* flags : {"--epochs 0", "--epochs 1.5", "--batch_size 99999999999"}) {
    expect_one_line(flags, "takes a whole number");
  }
  for (const char* flags : {"--lr 1", "--epochs"}) expect_one_line(flags, "bad flag");
}

TEST_F(Minimal, AFailedCallEndsAllRanksAndIsNamed) {
  for (const auto& [variable, cause] : {std::pair("DDP_EMULATOR_GPUS=0", "no GPU"),
                                        {"DDP_EMULATOR_GPUS=1", "ncclCommInitRank"},
                                        {"DDP_EMULATOR_DEFECT=few-registers", "error 701"}}) {
    EXPECT_THAT(minimal("", 2, {variable}),
                testing::FieldsAre(testing::Ne(0), testing::_, HasSubstr(cause), testing::_));
  }
  fs::create_directory(folder_ / "model.safetensors.part");
  EXPECT_THAT(minimal("", 2).err, HasSubstr("cannot write model.safetensors"));
}

}  // namespace
}  // namespace ddp

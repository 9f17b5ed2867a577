// examples/own_model.cpp, and with it the engine's entry point.
#include <csignal>

#include "engine/launch/host.h"
#include "support/program.h"

namespace ddp {
namespace {

using testing::AllOf;
using testing::HasSubstr;

template <class Base>
class WithOwnModel : public Base {
 protected:
  WithOwnModel() { this->program_ = {DDP_OWN_MODEL, "--data_dir", "data"}; }

  // The one error of a run that must be refused.
  std::string refused(const std::string& flags, int ranks = 2) const {
    return one_error({this->run(words(flags), mpiexec(ranks))}, 2);
  }
};
using OwnModel = WithOwnModel<ProgramTest>;
using OwnModelUnderSrun = WithOwnModel<PlainSrunTest>;

TEST_F(OwnModel, IsShort) {
  EXPECT_LE(occurrences(read_file(DDP_TESTS_DIR "/../examples/own_model.cpp"), "\n"), 120);
}

TEST_F(OwnModel, LearnsTheSameOnOneRankAsOnTwo) {
  const Tensors alone = train("one", words("--epochs 10 --batch_size 10"));
  const Tensors shared = train("two", words("--epochs 10 --batch_size 5"), mpiexec(2));
  EXPECT_LT(largest_difference(alone, shared), 1e-5);
  ASSERT_EQ(metrics("two").size(), 10);
  EXPECT_EQ(metrics("two").back()["world_size"], 2);
  EXPECT_GT(metrics("two").back()["test_accuracy"], 0.8);
}

TEST_F(OwnModel, ResumesToTheUnbrokenRun) {
  const Tensors whole = train("whole", words("--batch_size 5 --epochs 3"), mpiexec(2));
  train("parts", words("--batch_size 5 --epochs 2 --resume auto"), mpiexec(2));
  const std::string first = "parts/checkpoint-11.safetensors";
  train("named", words("--batch_size 5 --epochs 3 --resume " + first), mpiexec(2));
  expect_same_run("named", "whole");

  EXPECT_THAT(run(words("--epochs 2 --resume auto --output-dir parts")).err,
              HasSubstr("has done its 22 steps"));

  // One rank keeps the checkpoint's global batch.
  EXPECT_LT(largest_difference(train("alone", words("--epochs 3 --resume " + first)), whole), 1e-5);

  fs::resize_file(folder_ / "parts/checkpoint-22.safetensors", 100);
  const Outcome outcome =
      run(words("--batch_size 5 --epochs 3 --resume auto --output-dir parts"), mpiexec(2));
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("warning: cannot resume"), HasSubstr("from " + first)));
  expect_same_run("parts", "whole");
}

TEST_F(OwnModel, KeepsAnEarlierRunAndResumesNoOther) {
  const Tensors first = train("out", {});
  EXPECT_THAT(refused("--output-dir out"), HasSubstr("already holds a run. Add --resume auto"));
  EXPECT_THAT(refused("--resume auto"), HasSubstr("output folder"));
  EXPECT_THAT(refused("--resume out/model.safetensors"), HasSubstr("no checkpoint"));
  EXPECT_THAT(refused("--resume " DDP_TESTS_DIR "/version-1/0.4.0/checkpoint-9.safetensors"),
              HasSubstr("another program"));
  write_dataset(folder_ / "data", {toy_dataset(90, 4, 8, 5, 1), toy_dataset(41, 4, 8, 5, 2)});
  EXPECT_THAT(refused("--resume auto --output-dir out"), HasSubstr("samples from 103 to 90"));
  write_dataset(folder_ / "data", {toy_dataset(103, 4, 8, 5, 9), toy_dataset(41, 4, 8, 5, 2)});
  EXPECT_THAT(refused("--resume auto --output-dir out"), HasSubstr("training set's checksum"));
  EXPECT_THAT(refused("--resume out"), HasSubstr("is a folder"));
  for (const char* name : {"out/checkpoint-1.safetensors", "out/checkpoint-2.safetensors"})
    fs::remove(folder_ / name);
  EXPECT_THAT(refused("--resume auto --output-dir out"), HasSubstr("but no checkpoint"));
  EXPECT_EQ(read_tensors(folder_ / "out/model.safetensors"), first);
}

TEST_F(OwnModel, RefusesBadFlags) {
  EXPECT_EQ(run(words("--epochs many")).status, 2);
  EXPECT_THAT(refused("--epochs 0", 1), HasSubstr("at least one epoch"));
  EXPECT_THAT(refused("--batch_size 0", 1), HasSubstr("at least one sample"));
  EXPECT_THAT(refused("--device tpu", 1), HasSubstr("auto, cpu or cuda"));
  EXPECT_THAT(refused("--precision fp8", 1), HasSubstr("fp32, tf32 or bf16"));
  EXPECT_THAT(refused("--precision bf16 --device cpu", 1), HasSubstr("needs a GPU"));
}

TEST_F(OwnModel, ReadsPlainOrGzippedFilesAndNamesABadOne) {
  const fs::path data = folder_ / "data";
  const std::string images = idx_file({2, 4, 8}, std::string(64, 'x'));
  const std::string labels = idx_file({2}, "\1\2");
  const auto write = [&](const std::string& test_images, const std::string& test_labels) {
    for (const std::string& name : names_in(data)) fs::remove(data / name);
    write_file(data / "train-images-idx3-ubyte.gz", gzip(images));
    write_file(data / "train-labels-idx1-ubyte", labels);
    write_file(data / "t10k-images-idx3-ubyte", test_images);
    write_file(data / "t10k-labels-idx1-ubyte.gz", test_labels);
  };
  std::string flipped = gzip(labels);
  flipped[flipped.size() - 5] ^= 1;  // in its checksum
  const std::array<std::string, 3> cases[]{
      {"", labels, "t10k-images-idx3-ubyte is cut short"},
      {images.substr(0, 70), labels, "t10k-images-idx3-ubyte is cut short"},
      {labels, labels, "not MNIST's"},
      {idx_file({0xffffffff, 0xffffffff, 64}, std::string(64, 'x')), labels, "damaged"},
      {images, flipped.substr(0, flipped.size() - 6), "t10k-labels-idx1-ubyte.gz is cut short"},
      {images, flipped, "damaged"},
      {images, idx_file({1}, "\1"), "2 images, but 1 labels"},
      {images, idx_file({2}, "\1\12"), "the label 10"},
      {idx_file({2, 8, 4}, std::string(64, 'x')), labels, "test images of 1x8x4"}};
  for (const auto& [test_images, test_labels, error] : cases) {
    write(test_images, test_labels);
    EXPECT_THAT(refused("--output-dir out", 1), HasSubstr(error));
  }
  write(images, gzip(labels));
  train("good", {});
  fs::remove(data / "train-labels-idx1-ubyte");
  EXPECT_THAT(refused("--output-dir out"), HasSubstr("cannot open data/train-labels"));
  EXPECT_FALSE(fs::exists(folder_ / "out"));
}

const Words kOwnModelForEver = words("--epochs 100000000 --output-dir out");

TEST_F(OwnModelUnderSrun, NamesALostRank) {
  const auto ranks = start_ranks({kOwnModelForEver, kOwnModelForEver});
  ranks[0]->wait_for_output("Epoch 1");
  kill(ranks[1]->id(), SIGKILL);
  EXPECT_THAT(one_error({ranks[0]->wait()}, 1), HasSubstr("lost rank 1 on " + host_name()));
}

TEST_F(OwnModelUnderSrun, SavesAndStopsOnASignal) {
  const auto ranks = start_ranks({kOwnModelForEver, kOwnModelForEver});
  ranks[0]->wait_for_output("Epoch 1");
  kill(ranks[1]->id(), SIGTERM);
  const Outcome first = ranks[0]->wait();
  EXPECT_EQ(first.status, 75) << first;
  EXPECT_THAT(first.err, AllOf(HasSubstr("stopped by SIGTERM; saved out/checkpoint-"),
                               HasSubstr("--resume auto --output-dir out")));
  EXPECT_EQ(ranks[1]->wait().status, 75);
}

#ifdef DDP_OWN_MODEL_EMULATED
TEST_F(OwnModel, LearnsTheSameOnEmulatedGpus) {
  const Tensors on_cpu = train("cpu", words("--epochs 2 --batch_size 20"));
  program_ = words("env -u CUDA_VISIBLE_DEVICES DDP_EMULATOR_GPUS=2") +
             Words{DDP_OWN_MODEL_EMULATED} + words("--data_dir data --device cuda --epochs 2");
  EXPECT_LT(largest_difference(train("one", words("--batch_size 20")), on_cpu), 1e-5);
  EXPECT_LT(largest_difference(train("two", words("--batch_size 10"), mpiexec(2)), on_cpu), 1e-5);
  EXPECT_EQ(metrics("two").back()["device"], "cuda");
  EXPECT_LT(largest_difference(train("bf16", words("--batch_size 20 --precision bf16")), on_cpu),
            1e-2);
}
#endif

}  // namespace
}  // namespace ddp

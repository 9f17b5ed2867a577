// cnn and resnet18, and images in colour.
#include "support/program.h"

namespace ddp {
namespace {

using testing::HasSubstr;

class Convolutional : public ProgramTest {
 protected:
  Convolutional() { write_cifar(folder_ / "data/cifar10", {toy_cifar(21, 1), toy_cifar(5, 2)}); }
};

TEST_F(Convolutional, AugmentedTrainingIsTheSameOnAnyNumberOfRanks) {
  for (const std::string model : {"cnn --dropout 0.1", "linear"}) {
    // The last global batch is one sample.
    const Words flags = words(
        "--dataset cifar10 --lr 0.01 --epochs 2 --global-batch-size 10 --overwrite "
        "--augment crop,flip --model " +
        model);
    const Tensors plain = train("plain", flags + Words{"--reference"});
    for (const auto& [ranks, more] : std::vector<std::pair<int, std::string>>{
             {1, ""}, {2, "--bucket-mb 0"}, {3, "--batch_size 3 --bucket-mb 0"}}) {
      EXPECT_LE(largest_difference(train("run", flags + words(more), mpiexec(ranks)), plain), 1e-6);
    }
    EXPECT_GE(largest_difference(train("run", flags + words("--augment none")), plain), 1e-4);
  }
}

TEST_F(Convolutional, TestingIsNotAugmented) {
  const Words flags = words("--dataset cifar10 --model cnn --lr 0 --epochs 1 --augment");
  train("with", flags + Words{"flip"});
  train("without", flags + Words{"none"});
  EXPECT_NE(metrics("with")[0]["train_loss"], metrics("without")[0]["train_loss"]);
  EXPECT_EQ(metrics("with")[0]["test_loss"], metrics("without")[0]["test_loss"]);
}

// The second step has one sample: rank 1 has none, and rank 0's last stage one value a channel.
TEST_F(Convolutional, ResNetSurvivesTheSmallestBatchesResumesAndIsEvaluated) {
  const Words flags =
      words("--dataset cifar10 --model resnet18 --momentum 0.9 --batch_size 10 --epochs 1");
  const Outcome outcome = run(flags + words("--output-dir unbroken"), mpiexec(2));
  EXPECT_THAT(outcome.err,
              testing::AllOf(HasSubstr("11181642 parameters"), HasSubstr("beside backward"),
                             testing::Not(HasSubstr("the result of one rank"))));
  const Tensors weights = read_tensors(folder_ / "unbroken/model.safetensors");
  EXPECT_EQ(weights.at("layer3.1.bn2.num_batches_tracked"), (HostTensor{{}, {2}, true}));
  EXPECT_EQ(weights.at("layer4.1.bn2.num_batches_tracked"), (HostTensor{{}, {1}, true}));

  EXPECT_EQ(train_stepwise("run", flags, mpiexec(2)), 1);
  expect_same_run("run", "unbroken");
  // One rank has only rank 0's statistics, so two must have tested with those.
  const std::string line = run(words("eval --checkpoint run/model.safetensors")).out;
  ASSERT_THAT(line, testing::StartsWith("Test loss: "));
  EXPECT_NEAR(std::stod(line.substr(11)), metrics("run")[0]["test_loss"], 1e-4);
}

TEST_F(Convolutional, ADivergenceNamesATinyLastBatchOnlyUnderBatchNorm) {
  const auto advice = [&](const std::string& more) {
    return one_error({run(words("--dataset cifar10 --lr 1e30 --batch_size 19 " + more))}, 1);
  };
  EXPECT_THAT(advice("--model resnet18"),
              HasSubstr("--drop-last to spare batch norm the last batch of 2"));
  for (const std::string more : {"--model resnet18 --drop-last", "--model cnn"})
    EXPECT_THAT(advice(more), HasSubstr("Try a lower --lr than 1e+30."));
}

TEST_F(Convolutional, BadInputIsNamed) {
  EXPECT_THAT(one_error({run(words("--dataset cifar10 --mean 0,1"))}, 2), HasSubstr("3 channels"));
  EXPECT_THAT(one_error({run(words("--augment blur"))}, 2), HasSubstr("crop, flip"));
  write_dataset(folder_ / "data", {toy_dataset(5, 3, 9, 2, 1), toy_dataset(5, 3, 9, 2, 1)});
  EXPECT_THAT(one_error({run(words("--model cnn"))}, 2), HasSubstr("too small"));
}

}  // namespace
}  // namespace ddp

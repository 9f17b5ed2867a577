// A model of your own, with an operation of its own, trained on MNIST by the engine alone.
//   make examples && mpiexec -n 2 ./ddp_own_model --data_dir data/mnist --output-dir run
// srun starts it as well. After a signal or a crash, repeat the command with --resume auto.
#include <zlib.h>

#include <CLI/CLI.hpp>

#include "engine/engine.h"

using namespace ddp;

// An operation on each element, here y = x * sigmoid(x), is just its arithmetic. That is compiled
// for both the CPU and the GPU, where it also takes in the bias before it.
struct Silu {
  DDP_ANYWHERE static float forward(float x) { return x / (1 + expf(-x)); }

  // Turns the gradient of y into that of x.
  DDP_ANYWHERE static float backward(float x, float dy) {
    const float sigmoid = 1 / (1 + expf(-x));
    return dy * sigmoid * (1 + x * (1 - sigmoid));
  }
};

// A layer computes nothing. It records its operation on the tape, once, and every step replays it.
Variable silu(Variable x) { return activate(x, Silu()); }

constexpr int kClasses = 10;

// The model, as forward() would be in PyTorch. The names are those in model.safetensors.
Variable network(Variable images) {
  const Variable hidden = silu(linear("hidden", flatten(images), 128));
  return linear("output", hidden, kClasses);
}

// Reads an IDX file of bytes, gzipped or not, and fills in its extents.
std::vector<uint8_t> read_idx(std::string path, std::span<int> extents) {
  if (std::filesystem::exists(path + ".gz")) path += ".gz";
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) throw bad_input("cannot open {}: {}. Check --data_dir.", path, errno_text());
  const auto read_number = [&] {  // of four bytes, the highest first
    uint32_t number = 0;
    for (int i = 0; i < 4; ++i) number = number << 8 | gzgetc(file.get());
    return static_cast<int>(number);
  };
  const bool is_idx = read_number() == 0x800 + std::ssize(extents);
  double size = 1;
  for (int& extent : extents) {
    extent = read_number();
    size *= std::max(extent, 0);
  }
  std::vector<uint8_t> bytes;
  for (int byte = gzgetc(file.get()); byte >= 0; byte = gzgetc(file.get())) bytes.push_back(byte);
  int status = Z_OK;
  gzerror(file.get(), &status);
  if (!is_idx || status != Z_OK || bytes.empty() || std::ssize(bytes) != size)
    throw bad_input("{} is cut short, damaged or not MNIST's. Download it again.", path);
  return bytes;
}

Images read_mnist(const std::string& prefix) {
  std::array<int, 3> extents{};  // count, height and width
  const auto labels = read_idx(prefix + "-labels-idx1-ubyte", std::span(extents).first(1));
  auto pixels = read_idx(prefix + "-images-idx3-ubyte", extents);
  const ImageShape shape{.channels = 1, .height = extents[1], .width = extents[2]};
  return labelled_images(prefix, shape, std::move(pixels), {labels.begin(), labels.end()},
                         kClasses);
}

int main(int argc, char** argv) {
  std::string data_dir = "data/mnist";
  ProgramConfig config;
  config.epochs = 1;
  config.schedule.lr = 0.1;  // of plain SGD, unless config.step.update says otherwise
  config.wording = {{advice::kResume, "To go on, repeat it with --resume auto --output-dir {}"},
                    {advice::kKeepEarlierRun, "Add --resume auto, or give another --output-dir."}};

  CLI::App app("Trains a small network on MNIST");
  app.option_defaults()->always_capture_default();
  app.add_option("--data_dir", data_dir, "The folder with MNIST's four files, gzipped or not");
  app.add_option("--epochs", config.epochs, "Passes over the training set");
  app.add_option("--batch_size", config.step.micro_batch_size, "A rank's samples in a step");
  app.add_option("--device", config.step.device, "auto, cpu or cuda");
  app.add_option("--precision", config.step.precision, "fp32, or on a GPU tf32 or bf16");
  app.add_option("--output-dir", config.output_dir, "By default, a new folder under runs/");
  app.add_option("--resume", config.resume, "A checkpoint, or auto for that folder's newest");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }

  // Every rank calls this function. The engine does the rest, from the launcher to checkpoints.
  return train_main(config, [&] {
    const Images train = read_mnist(data_dir + "/train");
    const Images test = read_mnist(data_dir + "/t10k");
    return TrainingSetup{.task = std::make_shared<ClassificationTask>(train.shape, network),
                         .make_loaders = image_loaders(train, test)};
  });
}

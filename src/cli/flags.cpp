#include "cli/flags.h"

#include <algorithm>
#include <charconv>
#include <climits>
#include <sstream>

#include "data/catalogue.h"
#include "data/synthetic.h"

namespace ddp {
namespace {

constexpr int kWidest = 1 << 20;

// Checks a decimal number, and rewrites it so that CLI11 cannot take "010" for octal.
template <class T>
CLI::Validator within(T lowest, T highest, bool or_highest = true) {
  const auto check = [=](std::string& text) {
    std::erase(text, '_');  // as in 10_000, which TOML and Python allow
    if (text.starts_with('+')) text.erase(0, 1);
    T value{};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size() ||
        !(value >= lowest && (value < highest || (or_highest && value == highest)))) {
      return fmt::format("'{}' is not a {} from {} to {}{}", text,
                         std::is_integral_v<T> ? "whole number" : "number", lowest,
                         or_highest ? "" : "below ", highest);
    }
    text = fmt::format("{}", value);
    return std::string();
  };
  return {check, ""};
}

CLI::Validator fraction() { return within(0.0, 1.0, /*or_highest=*/false); }

// The numbers of a list such as 256,128.
template <class T>
std::vector<T> numbers_in(const std::string& list, const char* flag, const CLI::Validator& range) {
  std::vector<T> numbers;
  std::istringstream items(list + ",");
  for (std::string item; std::getline(items, item, ',');) {
    const std::string error = range(CLI::detail::trim(item));
    if (!error.empty()) throw CLI::ValidationError(flag, error);
    std::from_chars(item.data(), item.data() + item.size(), numbers.emplace_back());
  }
  return numbers;
}

CLI::Validator not_empty() {
  return {[](const std::string& text) { return text.empty() ? "the value is empty" : ""; }, ""};
}

void add_data_flags(CLI::App& app, Options& options) {
  ModelDescription& description = options.description;
  app.option_defaults()->group("Data");
  app.add_option("--data-dir,--data-path", options.data_dir, "Where the data is, or is to go")
      ->check(not_empty());
  std::set<std::string> datasets{kSynthetic};
  for (const auto& entry : catalogue()) datasets.insert(entry.first);
  app.add_option("--dataset", description.dataset,
                 "What to download if it is not there, or to make up")
      ->check(CLI::IsMember(datasets));
  app.add_option("--mirror", options.mirrors, "Download from this URL instead; may be repeated")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->allow_extra_args(false)
      ->default_str("");
  app.add_option("--subset", options.subset,
                 "Of several data sets in one folder, such as emnist-letters");
  app.add_option("--label-column", options.label_column, "Of a CSV file: a name, first or last");
  app.add_option("--class-order", description.class_order,
                 "How class folders are numbered: 2 before 10, or as ImageFolder sorts them")
      ->check(CLI::IsMember({"natural", "torchvision"}));
  const auto set_size = [&description](std::string size) {
    std::ranges::replace(size, 'x', ',');
    description.image_size = numbers_in<int>(size, "--image-size", within(1, 2048));
    if (description.image_size.size() > 2) {
      throw CLI::ValidationError("--image-size", "give one number, or HEIGHTxWIDTH");
    }
    description.image_size.resize(2, int{description.image_size[0]});
  };
  app.add_option_function<std::string>("--image-size", set_size,
                                       "Resize the images: N, or HEIGHTxWIDTH");
  const auto set_mean = [&description](const std::string& list) {
    description.mean = numbers_in<double>(list, "--mean", within(-1e6, 1e6));
  };
  const auto set_deviation = [&description](const std::string& list) {
    description.deviation = numbers_in<double>(list, "--std", within(1e-6, 1e6));
  };
  app.add_option_function<std::string>(
      "--mean", set_mean, "The input is (pixel/255 - mean)/std; by default the data set's");
  app.add_option_function<std::string>("--std", set_deviation,
                                       "Each is one number, or one a channel");
  const auto set_augment = [&options](std::string list) {
    std::erase(list, ' ');
    if (list == "flip,crop") list = "crop,flip";
    if (list != "none" && list != "crop" && list != "flip" && list != "crop,flip") {
      throw CLI::ValidationError("--augment",
                                 "'" + list + "' is not crop, flip, crop,flip or none");
    }
    options.recipe.augment = list;
  };
  app.add_option_function<std::string>("--augment", set_augment,
                                       "crop (after padding by 4), flip, or crop,flip");
  app.add_option("--val-split", options.recipe.val_split,
                 "Hold out this part of the training set, to pick the best model")
      ->transform(fraction());
  app.add_option("--num-workers", "Accepted and not needed")->group("");
}

void add_model_flags(CLI::App& app, Options& options) {
  ModelDescription& description = options.description;
  app.option_defaults()->group("Model");
  app.add_option("--model", description.model)->check(CLI::IsMember(model_names()));
  app.add_flag("--small-stem", description.small_stem,
               "For resnet18: a 3x3 stem that keeps the image whole");
  const auto set_hidden = [&description](const std::string& list) {
    description.hidden = numbers_in<int>(list, "--hidden", within(1, kWidest));
  };
  app.add_option_function<std::string>("--hidden", set_hidden, "The mlp's hidden widths")
      ->default_str(fmt::format("{}", fmt::join(description.hidden, ",")));
  app.add_option("--classes", description.classes, "By default, as many as the labels have")
      ->transform(within(1, kWidest))
      ->default_str("");
  app.add_option("--dropout", options.recipe.dropout, "After each hidden layer")
      ->transform(fraction());
  app.add_option("--init", options.init,
                 "Start from the weights in this safetensors or torch.save file")
      ->check(not_empty());
}

void add_training_flags(CLI::App& app, Recipe& recipe) {
  app.option_defaults()->group("Training");
  app.add_option("--epochs", recipe.epochs, "Passes over the training set")
      ->transform(within(1, INT_MAX));
  app.add_option("--max-steps", recipe.max_steps, "End after this many optimizer steps")
      ->transform(within<int64_t>(1, INT64_MAX))
      ->default_str("");
  app.add_option("--batch-size", recipe.batch_size, "Samples a rank takes at once")
      ->transform(within(1, INT_MAX));
  app.add_option("--global-batch-size", recipe.global_batch_size,
                 "Samples a step; by default ranks x batch size")
      ->transform(within(1, INT_MAX))
      ->default_str("");
  app.add_flag("--drop-last", recipe.drop_last, "Leave out an epoch's last, short batch");
  app.add_option("--seed", recipe.seed, "For the first weights, the shuffle, dropout and the split")
      ->transform(within<uint64_t>(0, UINT64_MAX));
  app.add_flag_callback(
      "--no-shuffle", [&recipe] { recipe.shuffle = false; }, "Take the samples in file order");
  app.add_option("--loss", recipe.loss)->check(CLI::IsMember({"cross-entropy", "mse"}));
  app.add_option("--label-smoothing", recipe.label_smoothing, "For cross-entropy")
      ->transform(within(0.0, 1.0));
}

void add_optimizer_flags(CLI::App& app, Recipe& recipe) {
  app.option_defaults()->group("Optimizer");
  app.add_option("--optimizer,--opt", recipe.optimizer)
      ->check(CLI::IsMember({"sgd", "adam", "adamw"}));
  app.add_option("--lr", recipe.lr, "Learning rate")->transform(within(0.0, 3e38));
  app.add_option("--momentum", recipe.momentum, "For sgd")->transform(within(0.0, 1.0));
  app.add_flag("--nesterov", recipe.nesterov, "For sgd with momentum");
  const auto set_betas = [&recipe](const std::string& list) {
    const auto betas = numbers_in<double>(list, "--betas", fraction());
    if (betas.size() != 2) {
      throw CLI::ValidationError("--betas", "'" + list + "' is not two numbers, such as 0.9,0.999");
    }
    recipe.betas = {betas[0], betas[1]};
  };
  app.add_option_function<std::string>("--betas", set_betas, "For adam and adamw")
      ->default_str(fmt::format("{}", fmt::join(recipe.betas, ",")));
  // With less, a weight whose gradient is zero or underflows would be divided by nothing.
  app.add_option("--eps", recipe.eps, "For adam and adamw")->transform(within(1e-16, 1e6));
  app.add_option("--weight-decay", recipe.weight_decay, "On all parameters")
      ->transform(within(0.0, 1e6));
  app.add_option("--clip-grad", recipe.clip_grad,
                 "The largest norm of the gradients; 0 is no limit")
      ->transform(within(0.0, 3e38));
  app.add_option("--schedule,--sched", recipe.schedule, "Of the learning rate, after the warm-up")
      ->check(CLI::IsMember({"constant", "cosine", "linear"}));
  app.add_option("--warmup-steps", recipe.warmup_steps, "Rise to --lr over so many steps")
      ->transform(within<int64_t>(0, INT64_MAX));
  app.add_option("--warmup-epochs", recipe.warmup_epochs, "Or over so many epochs")
      ->transform(within(0.0, 1e9));
  app.add_option("--min-lr", recipe.min_lr, "Where the schedule ends")
      ->transform(within(0.0, 3e38));
}

void add_run_flags(CLI::App& app, Options& options) {
  app.option_defaults()->group("Output");
  app.add_option("--output-dir", options.output_dir, "By default, a new folder under runs/")
      ->check(not_empty());
  app.add_flag("--overwrite", options.overwrite, "Replace a run that is in that folder");
  app.add_option("--resume", options.resume,
                 "Go on from a checkpoint file, or with auto from that folder's newest")
      ->check(not_empty());
  app.add_option("--time-limit", options.time_limit,
                 "Save and stop within so many seconds; by default the SLURM job's")
      ->transform(within(1e-6, 1e9))
      ->default_str("");
  app.add_option("--checkpoint-every", options.train.checkpoint_every,
                 "Save every so many steps, as well as each epoch")
      ->transform(within<int64_t>(1, INT64_MAX))
      ->default_str("");
  app.add_flag("--tensorboard", options.tensorboard, "Write scalars for TensorBoard too");
  app.add_option("--trace", options.train.trace,
                 "Write a few steps of every rank to this file, for Perfetto")
      ->check(not_empty());
  app.add_option("--log-every", options.train.log_every,
                 "Write the loss to steps.jsonl every so many steps")
      ->transform(within<int64_t>(1, INT64_MAX))
      ->default_str("");
  app.add_option("--eval-every", options.train.eval_every,
                 "The same, with the test and validation scores")
      ->transform(within<int64_t>(1, INT64_MAX))
      ->default_str("");

  app.option_defaults()->group("Machine");
  app.add_option("--device", options.device)->check(CLI::IsMember({"auto", "cpu", "cuda"}));
  app.add_option("--precision", options.recipe.precision, "Of the matrix products on a GPU")
      ->check(CLI::IsMember({"fp32", "tf32", "bf16"}));
  app.add_option("--bucket-mb", options.train.bucket_mb,
                 "Gradients are summed so many MiB at a time")
      ->transform(within(0.0, 1e9));
  app.add_option("--threads", options.threads, "For each rank; by default as many as help")
      ->transform(within(1, 1024))
      ->default_str("");
  app.add_flag("--no-sync", options.train.no_sync,
               "Skip the sum of the gradients, to watch the replicas drift");
  app.add_flag("--reference", options.train.reference, "Use the plain, slow path");
}

void add_check_flags(CLI::App& app, CheckOptions& check) {
  app.option_defaults()->group("For check");
  app.add_option("--min-bandwidth", check.min_bandwidth, "Fail below this bus bandwidth, in GB/s")
      ->transform(within(0.0, 1e9));
  app.add_option("--seconds", check.seconds, "Repeat the checks for so long")
      ->transform(within(0.0, 1e9));
}

void add_launch_flags(CLI::App& app, LaunchOptions& launch) {
  app.option_defaults()->group(kLaunchGroup);
  const auto set_ranks = [&launch](std::string count) {
    const std::string error = count == "gpu" ? "" : within(1, 4096)(count);
    if (!error.empty()) throw CLI::ValidationError("--nproc-per-node", error + ", or gpu");
    launch.ranks_per_node = count == "gpu" ? 0 : std::stoi(count);
  };
  app.add_option_function<std::string>("--nproc-per-node", set_ranks,
                                       "Ranks on each node: a number, or gpu for one a GPU")
      ->default_str("1");
  app.add_option("--nnodes", launch.nodes, "By default SLURM's, or 1")
      ->transform(within(1, 65536))
      ->default_str("");
  app.add_option("--node-rank", launch.node_rank, "This node's number; by default SLURM's")
      ->transform(within(0, 65535))
      ->default_str("");
  app.add_option("--master-addr", launch.master_addr, "Node 0's name; by default SLURM's")
      ->check(not_empty());
  app.add_option("--master-port", launch.master_port, "The same on all nodes; by default 29500")
      ->transform(within(1, 65535))
      ->default_str("");
}

}  // namespace

void add_rendezvous_flags(CLI::App& app, Options& options) {
  app.option_defaults()->group("Ranks");
  app.add_option("--launcher", options.launcher, "Whose variables give the rank")
      ->check(CLI::IsMember(launcher_names()));
  app.add_option("--timeout", options.meeting.timeout,
                 "Longest wait for a silent rank, or with all ranks waiting, in seconds")
      ->transform(within(0.1, 1e6));
  app.add_option("--port", options.meeting.port,
                 "Where the ranks meet; by default from the job's id")
      ->transform(within(1, 65535))
      ->default_str("");
  app.add_option("--local-rank", "What torch.distributed.launch adds; not needed")->group("");
}

void add_flags(CLI::App& app, Options& options) {
  app.add_option("--config", options.config,
                 "A TOML file of flag = value; the command line beats it")
      ->check(not_empty())
      ->configurable(false);
  add_data_flags(app, options);
  add_model_flags(app, options);
  add_training_flags(app, options.recipe);
  add_optimizer_flags(app, options.recipe);
  add_run_flags(app, options);
  add_rendezvous_flags(app, options);
  app.option_defaults()->group("For eval and predict");
  app.add_option("--checkpoint", options.checkpoint, "A model file or a checkpoint");
  app.add_flag("--as-is", options.predict.as_is,
               "Only resize an image: do not find and redraw its figure");
  app.add_flag("--json", options.json, "Print JSON, from eval, predict and check");
  add_check_flags(app, options.check);
  add_launch_flags(app, options.launch);
}

}  // namespace ddp

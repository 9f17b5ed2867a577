#include "cli/options.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <climits>
#include <sstream>

#include "cli/config.h"
#include "cli/version.h"
#include "data/catalogue.h"
#include "data/synthetic.h"
#include "util/text.h"

namespace ddp {
namespace {

constexpr int kWidest = 1 << 20;
constexpr const char* kLaunchGroup = "For launch";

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
  app.add_option("--model", description.model)
      ->check(CLI::IsMember(std::vector<std::string>(kModels.begin(), kModels.end())));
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
  app.add_option("--init", options.init, "Start from the weights in this safetensors file")
      ->check(not_empty());
}

void add_training_flags(CLI::App& app, Recipe& recipe) {
  app.option_defaults()->group("Training");
  app.add_option("--epochs", recipe.epochs)->transform(within(1, INT_MAX));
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
  app.add_option("--weight-decay", recipe.weight_decay)->transform(within(0.0, 1e6));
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
  app.add_flag("--reference", options.train.reference, "Use the plain, slow path");
}

void add_meeting_flags(CLI::App& app, Options& options) {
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

// Takes the ranks' flags off the arguments of `launch ... -- FLAGS`.
std::vector<std::string> split_off_flags(std::vector<std::string>& arguments) {
  const auto dashes = std::ranges::find(arguments, "--");
  if (dashes == arguments.end() || std::find(arguments.begin(), dashes, "launch") == dashes)
    return {};
  std::vector<std::string> flags(dashes + 1, arguments.end());
  arguments.erase(dashes, arguments.end());
  return flags;
}

// NOLINTNEXTLINE(misc-no-recursion): the ranks' flags are parsed too
void check_launch_flags(const CLI::App& app, const Options& options) {
  const bool launching = options.command == Command::launch;
  for (const CLI::Option* option : app.get_options()) {
    if (option->count() == 0 || launching == (option->get_group() == kLaunchGroup)) continue;
    throw bad_input("--{} is {}: ddp_mnist launch --nproc-per-node 2 -- --epochs 10",
                    option->get_single_name(),
                    launching ? "for the ranks, and goes after two dashes" : "for launch");
  }
  if (launching && parse_options(options.launch.flags).command == Command::launch) {
    throw bad_input("launch cannot start launch. Give the ranks' flags after the two dashes.");
  }
}

// --batch_size is --batch-size. What follows '=' is a value, and stays as it is.
void dash_flag_names(std::vector<std::string>& arguments) {
  for (std::string& word : arguments) {
    if (word.starts_with("--")) std::replace(word.begin(), std::ranges::find(word, '='), '_', '-');
  }
}

// One statement of a config file, as its flag and the values to give it.
std::pair<CLI::Option*, std::vector<std::string>> parse_statement(CLI::App& app,
                                                                  const std::string& text) {
  CLI::ConfigTOML toml;
  toml.comment('\0');  // comments are gone, and a # that is left belongs to a string
  std::istringstream stream(text);
  const std::vector<CLI::ConfigItem> items = toml.from_config(stream);
  if (text.find('=') == std::string::npos || items.size() != 1) {
    throw bad_input("'{}' is not key = value. Use the flags' names as keys, without tables",
                    CLI::detail::trim_copy(text));
  }
  const std::string key = items[0].fullname();
  CLI::Option* flag = app.get_option_no_throw("--" + CLI::detail::find_and_replace(key, "_", "-"));
  if (flag == nullptr || !flag->get_configurable()) {
    throw bad_input("{} is no flag that a file can give. See ddp_mnist --help", key);
  }

  const std::vector<std::string>& values = items[0].inputs;
  const std::string name = flag->get_single_name();
  const std::string joined = CLI::detail::join(values, ",");
  if (name == "mirror") return {flag, values};
  if (std::set<std::string>{"hidden", "betas", "mean", "std", "augment", "image-size"}.contains(
          name)) {
    // A bare 0,5 would be a list, and is more likely a half.
    if (values.size() == 1 || text.find('[') != std::string::npos || name == "hidden" ||
        name == "betas")
      return {flag, {joined}};
  }
  if (values.size() != 1) {
    throw bad_input("{} takes one value. Put text in quotes, and write 0.5 for 0,5", key);
  }
  if (flag->get_expected_min() == 0 && joined != "true" && joined != "false") {
    throw bad_input("{} is '{}'. Write true or false", key, joined);
  }
  return {flag, values};
}

// After the command line: the file gives the flags that were not there.
void apply_config(CLI::App& app, const std::string& path) {
  std::set<const CLI::Option*> seen;
  for (const Statement& statement : read_statements(path)) {
    try {
      const auto [flag, values] = parse_statement(app, statement.text);
      if (!seen.insert(flag).second) {
        throw bad_input("{} is there twice. Keep one", flag->get_single_name());
      }
      if (flag->count() == 0 && !values.empty()) flag->add_result(values)->run_callback();
    } catch (const std::runtime_error& error) {  // CLI11's too
      throw bad_input("{}: {}.", statement.place, error.what());
    }
  }
}

Error unknown_word(const CLI::App& app, const std::string& word) {
  std::vector<std::string> known;
  for (const CLI::Option* option : app.get_options()) {
    for (const std::string& name : option->get_lnames()) known.push_back("--" + name);
  }
  for (const CLI::App* command : app.get_subcommands({})) known.push_back(command->get_name());
  const std::string nearest = nearest_word(word.substr(0, word.find('=')), known);
  return bad_input("{} is no flag or command. {}", word,
                   nearest.empty() ? "See ddp_mnist --help." : "Did you mean " + nearest + "?");
}

void take_normalisation_of_dataset(Options& options) {
  ModelDescription& description = options.description;
  if (description.dataset == kSynthetic) return;
  const CatalogueEntry entry = catalogue().at(description.dataset);
  if (!options.given.contains("--mean")) description.mean = entry.mean;
  if (!options.given.contains("--std")) description.deviation = entry.deviation;
}

}  // namespace

void check_recipe(const Recipe& recipe) {
  if (recipe.momentum != 0 && recipe.optimizer != "sgd") {
    throw bad_input("--momentum is for sgd, and {} has its own. Leave it out.", recipe.optimizer);
  }
  if (recipe.nesterov && recipe.momentum == 0) {
    throw bad_input("--nesterov is for sgd with momentum. Give a --momentum above 0, up to 1.");
  }
  if (recipe.warmup_steps != 0 && recipe.warmup_epochs != 0) {
    throw bad_input("--warmup-steps and --warmup-epochs both set the warm-up. Make one of them 0.");
  }
  if (recipe.min_lr > recipe.lr) {
    throw bad_input("--min-lr {} is above --lr. Give a number from 0 to {}.", recipe.min_lr,
                    recipe.lr);
  }
  if (recipe.label_smoothing != 0 && recipe.loss == "mse") {
    throw bad_input("--label-smoothing is for cross-entropy, not mse. Leave it out.");
  }
}

// NOLINTNEXTLINE(misc-no-recursion)
Options parse_options(std::vector<std::string> arguments) {
  Options options;
  CLI::App app("Data-parallel training on MNIST: alone, or under any launcher.", "ddp_mnist");
  app.footer(R"(Flags take - or _ between words. Examples:
  ddp_mnist --model cnn --optimizer adamw --epochs 3 --output-dir runs/cnn
  srun ddp_mnist --model resnet18 --dataset cifar10 --augment crop,flip --resume auto
  ddp_mnist launch --nproc-per-node 2 -- --data_dir photos --image-size 64
  ddp_mnist predict --checkpoint runs/cnn/best.safetensors digit.png
  srun ddp_mnist check)");
  app.get_formatter()->column_width(36);
  app.set_version_flag("--version", version_text,
                       "Print the version, the backends, the GPUs and the libraries");
  app.option_defaults()->always_capture_default()->multi_option_policy(
      CLI::MultiOptionPolicy::TakeLast);
  std::string config;
  app.add_option("--config", config, "A TOML file of flag = value; the command line beats it")
      ->check(not_empty())
      ->configurable(false);
  add_data_flags(app, options);
  add_model_flags(app, options);
  add_training_flags(app, options.recipe);
  add_optimizer_flags(app, options.recipe);
  add_run_flags(app, options);
  add_meeting_flags(app, options);
  app.option_defaults()->group("For eval and predict");
  app.add_option("--checkpoint", options.checkpoint, "A model file or a checkpoint");
  app.add_flag("--as-is", options.predict.as_is,
               "Only resize a picture: do not find and redraw its figure");
  app.add_flag("--json", options.json, "Print JSON, from predict and check");
  add_check_flags(app, options.check);
  add_launch_flags(app, options.launch);

  // All commands take all flags, so a job script can give each the same ones.
  app.allow_extras()->fallthrough()->require_subcommand(0, 1);
  app.add_subcommand("train", "Train a model (the default)");
  const CLI::App* eval = app.add_subcommand("eval", "Test the model in --checkpoint");
  CLI::App* predict =
      app.add_subcommand("predict", "Classify PNG and JPEG files: predict --checkpoint F IMAGE...");
  predict->add_option("images", options.predict.images)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  const CLI::App* download = app.add_subcommand("download", "Get the data set, on a login node");
  const CLI::App* check = app.add_subcommand("check", "Test the cluster, in place of training");
  const CLI::App* launch =
      app.add_subcommand("launch", "Start this node's ranks: launch --nproc-per-node N -- FLAGS");
  for (CLI::App* command : app.get_subcommands({})) command->set_help_flag();

  options.train.command = "ddp_mnist";
  for (const std::string& word : arguments) options.train.command += " " + shell_word(word);
  options.launch.flags = split_off_flags(arguments);
  dash_flag_names(arguments);
  std::ranges::reverse(arguments);  // as CLI11 wants them
  try {
    app.parse(arguments);
  } catch (const CLI::CallForHelp&) {
    options.help = app.get_formatter()->make_help(&app, "ddp_mnist", CLI::AppFormatMode::Normal);
  } catch (const CLI::CallForVersion& version) {
    options.help = version.what();
  } catch (const CLI::ParseError& error) {
    throw bad_input("{}. See ddp_mnist --help.", error.what());
  }
  if (!options.help.empty()) {
    options.command = Command::help;
    return options;
  }

  if (const auto extras = app.remaining(/*recurse=*/true); !extras.empty()) {
    throw unknown_word(app, extras.front());
  }
  if (!config.empty()) apply_config(app, config);
  for (const CLI::Option* option : app.get_options()) {
    if (option->count() > 0) options.given.insert("--" + option->get_single_name());
  }
  if (eval->parsed()) options.command = Command::eval;
  if (download->parsed()) options.command = Command::download;
  if (check->parsed()) options.command = Command::check;
  if (predict->parsed()) options.command = Command::predict;
  if (launch->parsed()) options.command = Command::launch;
  check_launch_flags(app, options);
  if ((eval->parsed() || predict->parsed()) && options.checkpoint.empty()) {
    throw bad_input("{} needs a model. Name its file with --checkpoint.",
                    eval->parsed() ? "eval" : "predict");
  }
  if (predict->parsed() && options.predict.images.empty()) {
    throw bad_input("predict needs pictures. Name PNG or JPEG files after the flags.");
  }
  if (options.command == Command::train && !options.checkpoint.empty()) {
    throw bad_input(
        "--checkpoint is for eval. For a new run from those weights, use --init; to go on with "
        "their run, --resume.");
  }
  take_normalisation_of_dataset(options);
  if (options.given.contains("--max-steps") && !options.given.contains("--epochs")) {
    options.recipe.epochs = 0;
  }
  if (options.resume.empty()) check_recipe(options.recipe);  // else a checkpoint may complete it
  return options;
}

Options parse_meeting_flags(std::vector<std::string> arguments) {
  Options options;
  CLI::App app;
  app.set_help_flag();
  app.allow_extras()->option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  add_meeting_flags(app, options);
  // `launch` is no rank.
  if (!arguments.empty() && arguments[0] == "launch") arguments = {"--launcher", "none"};
  dash_flag_names(arguments);
  std::ranges::reverse(arguments);
  try {
    app.parse(arguments);
  } catch (const CLI::ParseError&) {
    options = {};
  }
  options.meeting.timeout = std::min(options.meeting.timeout, kQuietWait);
  return options;
}

}  // namespace ddp

#include "cli/options.h"

#include <algorithm>
#include <span>

#include "cli/config.h"
#include "cli/flags.h"
#include "cli/version.h"
#include "data/catalogue.h"
#include "data/synthetic.h"
#include "util/text.h"

namespace ddp {
namespace {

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

// Gives the flag the setting's values, unless the command line has.
void apply_setting(CLI::App& app, const Setting& setting, std::set<const CLI::Option*>& seen) {
  const auto& [place, key, values] = setting;
  CLI::Option* flag = app.get_option_no_throw("--" + CLI::detail::find_and_replace(key, "_", "-"));
  if (flag == nullptr || !flag->get_configurable()) {
    throw bad_input("{} is no flag that a file can give. See ddp_mnist --help", key);
  }
  const std::string name = flag->get_single_name();
  if (!seen.insert(flag).second) throw bad_input("{} is there twice. Keep one", name);
  const std::set<std::string> lists{"hidden",  "betas",      "mean",  "std",
                                    "augment", "image-size", "mirror"};
  if (values.size() != 1 && !lists.contains(name)) throw bad_input("{} takes one value", key);
  const std::string joined = CLI::detail::join(values, ",");
  if (flag->get_expected_min() == 0 && joined != "true" && joined != "false") {
    throw bad_input("{} is '{}'. Write true or false", key, joined);
  }
  if (flag->count() > 0 || (name == "mirror" && values.empty())) return;
  flag->add_result(name == "mirror" ? values : std::vector{joined})->run_callback();
}

void apply_config(CLI::App& app, const std::string& path) {
  constexpr size_t kMostListed = 20;
  std::set<const CLI::Option*> seen;
  std::vector<std::string> mistakes;
  for (const Setting& setting : read_config(path)) {
    try {
      apply_setting(app, setting, seen);
    } catch (const std::runtime_error& error) {  // CLI11's too
      if (mistakes.size() < kMostListed)
        mistakes.push_back(fmt::format("{}: {}.", setting.place, error.what()));
    }
  }
  if (!mistakes.empty()) throw bad_input("{}", fmt::join(mistakes, "\n"));
}

Error unknown_words(const CLI::App& app, const std::vector<std::string>& words) {
  std::vector<std::string> known;
  for (const CLI::Option* option : app.get_options()) {
    for (const std::string& name : option->get_lnames()) known.push_back("--" + name);
  }
  for (const CLI::App* command : app.get_subcommands({})) known.push_back(command->get_name());
  std::vector<std::string> lines;
  for (const std::string& word : words) {
    const bool is_flag =
        word.starts_with('-') && word.find_first_not_of("-.0123456789") != std::string::npos;
    if (!is_flag && !lines.empty()) continue;  // an unknown flag's value
    const std::string nearest = nearest_word(word.substr(0, word.find('=')), known);
    lines.push_back(
        fmt::format("{} is no flag or command. {}", word,
                    nearest.empty() ? "See ddp_mnist --help." : "Did you mean " + nearest + "?"));
  }
  return bad_input("{}", fmt::join(lines, "\n"));
}

// What to type for the same run. A rank of `launch` sees only the flags after the two dashes.
std::string command_of(std::span<const std::string> arguments) {
  std::string command = "ddp_mnist";
  if (arguments.size() >= 2 && arguments[0] == "--launcher" && arguments[1] == "launch") {
    command += fmt::format(" launch --nproc-per-node {} --",
                           shell_word(text_of(current_environment(), "WORLD_SIZE")));
    arguments = arguments.subspan(2);
  }
  for (const std::string& word : arguments) command += " " + shell_word(word);
  return command;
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
  add_flags(app, options);

  // All commands take all flags, so a job script can give each the same ones.
  app.allow_extras()->fallthrough()->require_subcommand(0, 1);
  app.add_subcommand("train", "Train a model (the default)");
  const CLI::App* eval = app.add_subcommand("eval", "Test the model in --checkpoint");
  CLI::App* predict =
      app.add_subcommand("predict", "Classify image files: predict --checkpoint F IMAGE...");
  predict->add_option("images", options.predict.images)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  const CLI::App* download = app.add_subcommand("download", "Get the data set, on a login node");
  const CLI::App* check = app.add_subcommand("check", "Test the cluster, in place of training");
  const CLI::App* launch =
      app.add_subcommand("launch", "Start this node's ranks: launch --nproc-per-node N -- FLAGS");
  for (CLI::App* command : app.get_subcommands({})) command->set_help_flag();

  options.train.command = command_of(arguments);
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
    throw unknown_words(app, extras);
  }
  if (!options.config.empty()) apply_config(app, options.config);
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
    throw bad_input("predict needs images. Name their files after the flags.");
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

Options parse_rendezvous_flags(std::vector<std::string> arguments) {
  Options options;
  CLI::App app;
  app.set_help_flag();
  app.allow_extras()->option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  add_rendezvous_flags(app, options);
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

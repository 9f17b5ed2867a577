#include "app/settings/command_line.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <span>

#include "app/settings/table.h"
#include "app/settings/toml.h"
#include "app/util/strings.h"
#include "engine/core/error.h"
#include "engine/core/text.h"
#include "engine/launch/rendezvous.h"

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
void check_launch_flags(const Request& request) {
  const bool launching = request.command == Command::launch;
  for (const Setting& setting : all_flags()) {
    if (!request.is_given(setting.key) || launching == setting.is_in(kLaunchGroup)) continue;
    throw bad_input("{} is {}: ddp_mnist launch --nproc-per-node 2 -- --epochs 10", setting.flag(),
                    launching ? "for the ranks, and goes after two dashes" : "for launch");
  }
  if (launching && parse_command_line(request.operands).command == Command::launch) {
    throw bad_input("launch cannot start launch. Give the ranks' flags after the two dashes.");
  }
}

void add_flag(CLI::App& app, const Setting& setting) {
  std::string names = setting.flag();
  for (const std::string& alias : setting.aliases()) names += "," + alias;
  const std::string help = setting.help;
  const Texts& choices = setting.accepted.choices;
  CLI::Option* flag = setting.is_switch() ? app.add_flag(names, help) : app.add_option(names, help);
  flag->take_last()->group(setting.group);
  if (setting.is_switch()) return;
  constexpr std::array kTypes{"",     "INT",     "INT",       "UINT",    "FLOAT",
                              "TEXT", "INT,...", "FLOAT,...", "TEXT ..."};
  flag->type_name(choices.empty() ? kTypes.at(setting.field.index())
                                  : fmt::format("{{{}}}", fmt::join(choices, ",")));
  if (setting.has_value({})) flag->default_str(setting.text({}));
}

// --scale 0.5 1 is --scale 0.5,1.
void join_pairs_of_numbers(Texts& arguments, const std::vector<Setting>& flags) {
  for (const Setting& setting : flags) {
    for (size_t i = 2; setting.is(kPair) && i < arguments.size(); ++i) {
      if (arguments[i - 2] != setting.flag() || arguments[i].find_first_of(".0123456789") != 0)
        continue;
      arguments[i - 1] += "," + arguments[i];
      arguments.erase(arguments.begin() + static_cast<ptrdiff_t>(i));
    }
  }
}

// Gives the settings what the command line has for them. The last value wins. Returns what is
// wrong with the values, so that a user can mend all at once.
Texts parse_into(Request& request, const std::vector<Setting>& flags, CLI::App& app,
                 Texts arguments) {
  for (const Setting& setting : flags) add_flag(app, setting);
  // --batch_size is --batch-size. What follows '=' is a value, and stays as it is.
  for (std::string& word : arguments) {
    if (word.starts_with("--")) std::replace(word.begin(), std::ranges::find(word, '='), '_', '-');
  }
  join_pairs_of_numbers(arguments, flags);
  std::ranges::reverse(arguments);  // as CLI11 wants them
  // It would take "[MASK] and [MASK]" for a list. No argument can hold a zero byte of its own.
  for (std::string& word : arguments) {
    if (word.starts_with('[') && word.find("[MASK]") != std::string::npos) word += '\0';
  }
  app.parse(arguments);
  for (std::string& operand : request.operands) std::erase(operand, '\0');
  Texts problems;
  for (const Setting& setting : flags) {
    const CLI::Option& flag = *app.get_option(setting.flag());
    for (const std::string& text : flag.results()) {
      if (&text != &flag.results().back() && !setting.holds<Texts>()) continue;
      try {
        setting.set(request, setting.is_switch() ? fmt::format("{}", flag.as<bool>()) : text);
        request.origins[setting.key] = Origin::command_line;
      } catch (const Error& error) {
        problems.push_back(fmt::format("{}. See ddp_mnist --help.", error.what()));
      }
    }
  }
  return problems;
}

// The model's type decides the bits, and these flags can only agree.
void check_bits(const Request& request, Texts& problems) {
  const bool is_binary = !request.description.model_type.empty();
  for (const auto& bits :
       {std::pair("--weight-bits", request.weight_bits), {"--input-bits", request.input_bits}}) {
    if (bits.second != (is_binary ? "32" : "1")) continue;
    problems.push_back(fmt::format(
        "{} {} is not offered {} --model-type extra-res, which is the model of one bit.",
        bits.first, bits.second, is_binary ? "with" : "without"));
  }
}

Texts unknown_words(const CLI::App& app, const std::vector<std::string>& words) {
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
    lines.push_back(fmt::format(
        "{} is no flag or command. {}", word,
        nearest.empty() ? "See ddp_mnist --help-all." : "Did you mean " + nearest + "?"));
    if (!is_flag && words.size() > 1 && app.count("--data-dir") > 0)
      lines.back() += " --data-path takes one path, and no list or blend of several.";
  }
  return lines;
}

// What to type for the same run. A rank of `launch` sees only the flags after the two dashes.
std::string command_line_of(std::span<const std::string> arguments) {
  std::string command = "ddp_mnist";
  if (arguments.size() >= 2 && arguments[0] == "--launcher" && arguments[1] == "launch") {
    command += fmt::format(" launch --nproc-per-node {} --",
                           shell_word(text_of(current_environment(), "WORLD_SIZE")));
    arguments = arguments.subspan(2);
  }
  for (const std::string& word : arguments) command += " " + shell_word(without_secrets(word));
  return command;
}

// A default in a file asks for nothing, and neither does a typed 0 that switches off what is off.
std::set<Flag> chosen_flags(const Settings& settings) {
  std::set<Flag> chosen;
  for (const auto& [flag, origin] : settings.origins) {
    if (origin == Origin::derived_before) continue;
    const std::string value = row_of(flag).text(settings);
    const bool is_off = value == "0" || value == "false" || value == "none";
    if (!row_of(flag).is_default(settings) || (origin == Origin::command_line && !is_off))
      chosen.insert(flag);
  }
  return chosen;
}

void refuse_incomplete_command(const Request& request) {
  const Command command = request.command;
  if ((command == Command::eval || command == Command::predict) && request.checkpoint.empty())
    throw bad_input("{} needs a model. Name its file with --checkpoint.", name_of(command));
  if (command == Command::predict && request.operands.empty()) {
    throw bad_input(
        "predict needs images. Name their files or folders after the flags; for BERT, give texts.");
  }
  if (command == Command::predict && request.csv && request.json)
    throw bad_input("--csv and --json are two forms of one result. Leave one out.");
  if (request.trains() && !request.checkpoint.empty()) {
    throw bad_input(
        "--checkpoint is for eval. For a new run from those weights, use --init; to go on with "
        "their run, --resume.");
  }
  if (command == Command::tokenize &&
      (!request.is_given(Flag::data_dir) || request.vocab_file.empty() ||
       request.output_prefix.empty())) {
    throw bad_input("tokenize needs --input, --vocab-file and --output-prefix. Give all three.");
  }
}

// The usual flags that the command reads, without those that it only takes for training's sake.
bool is_in_help_of(Command command, const Setting& setting) {
  if (command == Command::launch || setting.is_in(kLaunchGroup))
    return command == Command::launch && setting.is_in(kLaunchGroup);
  const bool has_ranks =
      command == Command::train || command == Command::eval || command == Command::check;
  if (!setting.is_read_by(command) || (setting.is_in(kRanksGroup) && !has_ranks)) return false;
  // The other commands have so few flags of their own that the rare ones are listed too.
  const bool is_own = command != Command::train && command != Command::check &&
                      setting.part != Setting::model && !setting.is_in(kRanksGroup);
  const bool is_asked_for = command == Command::eval && setting.key == Flag::class_order;
  if (command == Command::tokenize || is_asked_for) return true;
  if (setting.is(kRare) && !is_own) return false;
  if (command == Command::check)
    return setting.is(kInCheck) || setting.is_in(kRanksGroup) || setting.key == Flag::device;
  return command != Command::download || !setting.is_in("Model") || setting.is(kInDownload);
}

std::string help_of(CLI::App& app, const Texts& arguments) {
  const auto has = [&](const char* word) { return std::ranges::count(arguments, word) > 0; };
  const bool shows_all = has("--help-all") || has("--help_all");
  Command command = Command::train;
  for (int each = 0; each < static_cast<int>(Command::help); ++each) {
    if (app.got_subcommand(name_of(static_cast<Command>(each))))
      command = static_cast<Command>(each);
  }
  for (const Setting& setting : all_flags()) {
    if (!shows_all && !is_in_help_of(command, setting)) app.get_option(setting.flag())->group("");
  }
  if (shows_all || command == Command::train)
    return app.get_formatter()->make_help(&app, "ddp_mnist", CLI::AppFormatMode::Normal);

  app.description(app.get_subcommand(name_of(command))->get_description());
  app.footer("Flags take - or _ between words. --help-all lists those of all commands.");
  for (CLI::App* other : app.get_subcommands({})) app.remove_subcommand(other);
  return app.get_formatter()->make_help(&app, fmt::format("ddp_mnist {}", name_of(command)),
                                        CLI::AppFormatMode::Normal);
}

void add_commands(CLI::App& app, Request& request) {
  const auto add = [&](Command command, const char* help) {
    CLI::App* added = app.add_subcommand(name_of(command), help);
    added->set_help_flag();
    added->callback([&request, command] { request.command = command; });
    return added;
  };
  // All commands take all flags, so a job script can give each the same ones.
  app.allow_extras()->fallthrough()->require_subcommand(0, 1);
  add(Command::train, "Train a model (the default)");
  add(Command::eval, "Test the model in --checkpoint");
  add(Command::predict,
      "Classify images, or fill in [MASK]: predict --checkpoint F IMAGE_FOLDER_OR_TEXT...")
      ->add_option("images", request.operands)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  add(Command::download, "Get the data set, on a login node");
  add(Command::tokenize, "Write a corpus: tokenize --input F --vocab-file V --output-prefix P");
  add(Command::check, "Test the cluster, and the job that training's flags describe");
  add(Command::launch, "Start this node's ranks: launch --nproc-per-node N -- FLAGS");
}

}  // namespace

// NOLINTNEXTLINE(misc-no-recursion)
Request parse_command_line(std::vector<std::string> arguments) {
  Request request;
  CLI::App app("Data-parallel training on MNIST: alone, or under any launcher.", "ddp_mnist");
  app.footer(R"(Flags take - or _ between words. Examples:
  ddp_mnist --model cnn --optimizer adamw --epochs 3 --output-dir runs/cnn
  srun ddp_mnist --model resnet18 --dataset cifar10 --augment crop,flip --resume auto
  ddp_mnist launch --nproc-per-node 2 -- --data_dir photos --image-size 64
  ddp_mnist --init hf-hub:timm/resnet18.a1_in1k --data_dir photos --augment rrc,flip
  ddp_mnist --model bert --data-path corpus.txt --vocab-file vocab.txt --train-iters 1000
  ddp_mnist predict --checkpoint runs/cnn/best.safetensors digit.png
  srun ddp_mnist check)");
  app.get_formatter()->column_width(36);
  app.set_version_flag("--version", version_text,
                       "Print the version, the backends, the GPUs and the libraries");
  app.set_help_flag("-h,--help,--help-all", "Print a command's usual flags, or all flags");
  add_commands(app, request);

  request.command_line = command_line_of(arguments);
  request.operands = split_off_flags(arguments);
  Texts problems;
  try {
    problems = parse_into(request, all_flags(), app, arguments);
  } catch (const CLI::CallForHelp&) {
    request.help = help_of(app, arguments);
  } catch (const CLI::CallForVersion& version) {
    request.help = version.what();
  } catch (const std::runtime_error& error) {  // CLI11's, and ours
    throw bad_input("{}. See ddp_mnist --help.", error.what());
  }
  if (!request.help.empty()) {
    request.command = Command::help;
    return request;
  }

  std::ranges::copy(unknown_words(app, app.remaining(/*recurse=*/true)),
                    std::back_inserter(problems));
  if (problems.empty() && !request.config.empty()) request = with_config(request);
  request.chosen = chosen_flags(request);
  check_bits(request, problems);
  if (!problems.empty()) throw bad_input("{}", fmt::join(problems, "\n"));
  check_launch_flags(request);
  refuse_incomplete_command(request);

  // Two flags imply others.
  if (!request.load.empty() && request.resume.empty()) {
    request.resume = "auto";
    if (request.output_dir.empty()) request.output_dir = request.load;
  }
  if (request.is_given(Flag::max_steps) && !request.is_given(Flag::epochs)) {
    request.recipe.epochs = 0;
  }
  if (request.resume.empty()) check_recipe(request.recipe);  // else a checkpoint may complete it
  return request;
}

Request parse_rendezvous_flags(std::vector<std::string> arguments) {
  Request request;
  std::vector<Setting> flags = all_flags();
  std::erase_if(flags, [](const Setting& each) { return !each.is_in(kRanksGroup); });
  CLI::App app;
  app.allow_extras()->set_help_flag();
  // `launch` is no rank.
  if (!arguments.empty() && arguments[0] == "launch") arguments = {"--launcher", "none"};
  try {
    if (!parse_into(request, flags, app, arguments).empty()) request = {};
  } catch (const std::runtime_error&) {
    request = {};
  }
  request.timeout = std::min(request.timeout, kQuietWait);
  return request;
}

}  // namespace ddp

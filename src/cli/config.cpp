#include "cli/config.h"

#include <sstream>

#include "build_info.h"
#include "util/log.h"

namespace ddp {
namespace {

// Returns a line without its comment, and counts the arrays that it leaves open.
std::string without_comment(const std::string& line, const std::string& place, int& open_arrays) {
  char quote = 0;
  for (size_t i = 0; i < line.size(); ++i) {
    const char c = line[i];
    if (quote != 0) {
      if (c == quote) quote = 0;
      if (c == '\\' && quote == '"') ++i;
    } else if (c == '#') {
      return line.substr(0, i);
    } else if (c == '"' || c == '\'') {
      quote = c;
    } else if (c == '[' || c == ']') {
      open_arrays += c == '[' ? 1 : -1;
    }
  }
  if (quote != 0)
    throw bad_input("{}: a {} is not closed. Close it on the same line.", place, quote);
  return line;
}

// A literal string where it can be: only later versions of CLI11 know all of TOML's escapes.
std::string toml_string(const std::string& text) {
  if (text.find('\'') == std::string::npos) return "'" + text + "'";
  std::string escaped;
  for (const char c : text)
    escaped += c == '"' || c == '\\' ? std::string{'\\', c} : std::string{c};
  return '"' + escaped + '"';
}

}  // namespace

// CLI11 reads the statements. Left to find them, it would cut a string at a #, merge repeated keys
// and pass over what it does not understand.
std::vector<Statement> read_statements(const fs::path& path) {
  std::string text = read_file(path);
  if (text.find('\0') != std::string::npos) {
    throw bad_input("{} is not UTF-8 text. Save it as that, with lines of key = value.",
                    path.string());
  }
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);

  std::vector<Statement> statements;
  std::istringstream lines(text);
  int number = 0;
  int open_arrays = 0;
  for (std::string line; std::getline(lines, line);) {
    const std::string place = fmt::format("{}:{}", path.string(), ++number);
    if (!line.empty() && line.find('\r') < line.size() - 1) {
      throw bad_input("{}: a line ends in CR alone. Save the file with LF or CRLF.", place);
    }
    if (open_arrays <= 0) statements.push_back({place, ""});
    statements.back().text += without_comment(line, place, open_arrays) + ' ';
  }
  if (open_arrays > 0)
    throw bad_input("{}: a [ is not closed. Add its ].", statements.back().place);
  std::erase_if(statements, [](const Statement& statement) {
    return statement.text.find_first_not_of(" \t\r") == std::string::npos;
  });
  return statements;
}

std::string config_text(const Options& options, const RunRecord& record, int ranks) {
  const ModelDescription& description = record.description;
  const Recipe& recipe = record.recipe;
  std::string text = fmt::format("# A run of ddp_mnist {} on {}. Repeat it with --config.\n",
                                 kVersion, count_of(ranks, "rank"));
  const auto put = [&text]<class T>(const char* key, const T& value) {
    if constexpr (std::is_same_v<T, std::string>) {
      text += fmt::format("{} = {}\n", key, toml_string(value));
    } else {
      text += fmt::format("{} = {}\n", key, value);
    }
  };
  const auto put_if_given = [&](const char* key, const auto& value) {
    if (options.given.contains(std::string("--") + key)) put(key, value);
  };

  put("dataset", description.dataset);
  put("data-dir", fs::absolute(options.data_dir).string());
  put_if_given("subset", options.subset);
  put_if_given("label-column", options.label_column);
  put("class-order", description.class_order);
  if (!description.image_size.empty()) put("image-size", description.image_size);
  put("mean", description.mean);
  put("std", description.deviation);
  put("augment", recipe.augment);
  put("val-split", recipe.val_split);
  put("model", description.model);
  if (!description.hidden.empty()) put("hidden", description.hidden);
  if (description.small_stem) put("small-stem", true);
  put("classes", description.classes);
  put("dropout", recipe.dropout);
  if (!record.init.empty()) put("init", record.init);
  if (recipe.epochs != 0) put("epochs", recipe.epochs);
  if (recipe.max_steps != 0) put("max-steps", recipe.max_steps);
  put("batch-size", recipe.batch_size);
  put("global-batch-size", recipe.global_batch_size);
  put("drop-last", recipe.drop_last);
  put("no-shuffle", !recipe.shuffle);
  put("seed", recipe.seed);
  put("loss", recipe.loss);
  put("label-smoothing", recipe.label_smoothing);
  put("optimizer", recipe.optimizer);
  put("lr", recipe.lr);
  put("momentum", recipe.momentum);
  put("nesterov", recipe.nesterov);
  put("betas", recipe.betas);
  put("eps", recipe.eps);
  put("weight-decay", recipe.weight_decay);
  put("clip-grad", recipe.clip_grad);
  put("schedule", recipe.schedule);
  put("warmup-steps", recipe.warmup_steps);
  put("warmup-epochs", recipe.warmup_epochs);
  put("min-lr", recipe.min_lr);
  put("precision", recipe.precision);

  // These can change the rounding, or what is written.
  put_if_given("device", options.device);
  put_if_given("threads", options.threads);
  put_if_given("reference", options.train.reference);
  put_if_given("no-sync", options.train.no_sync);
  put_if_given("bucket-mb", options.train.bucket_mb);
  put_if_given("checkpoint-every", options.train.checkpoint_every);
  put_if_given("tensorboard", options.tensorboard);
  put_if_given("log-every", options.train.log_every);
  put_if_given("eval-every", options.train.eval_every);
  return text;
}

}  // namespace ddp

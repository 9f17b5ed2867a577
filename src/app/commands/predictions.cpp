#include "app/commands/predictions.h"

#include <nlohmann/json.hpp>

#include "app/commands/commands.h"
#include "app/tasks/classification.h"
#include "app/util/strings.h"

namespace ddp {
namespace {

// Shows the first three of the ranking.
std::string prediction_line(const std::string& input, const Ints& ranking,
                            const std::vector<float>& probabilities,
                            const std::function<std::string(int)>& name_of) {
  Texts likeliest(std::min<size_t>(ranking.size(), 3));
  for (size_t k = 0; k < likeliest.size(); ++k) {
    likeliest[k] =
        fmt::format("{} ({:.4f})", printable(name_of(ranking[k])), probabilities[ranking[k]]);
  }
  return fmt::format("{}: {}\n", printable(input), fmt::join(likeliest, ", "));
}

// A spreadsheet would run a cell that starts as a formula does, so that gets `guard` in front.
std::string csv_text(const std::string& text, const char* guard) {
  const bool looks_like_formula = text.find_first_of("=+-@\t\r\n ") == 0;
  std::string cell = looks_like_formula ? guard : "";
  for (const char c : is_utf8(text) ? text : printable(text)) cell.append(c == '"' ? 2 : 1, c);
  return '"' + cell + '"';
}

}  // namespace

PredictionPrinter::PredictionPrinter(const Job& job) : job_(job) {
  if (job.csv && !job.is_of_text()) print_result("file,class,name,probability\n");
}

void PredictionPrinter::print_image(const std::string& file, std::span<const float> logits) {
  const std::vector<float> probabilities = softmax(logits);
  const Ints ranking = ranking_of(probabilities);
  const int answer = ranking[0];
  const auto name_of = [&](int label) { return job_.description.name_of(label); };
  if (job_.json) {
    print_json(nlohmann::json{{"file", valid_utf8(file)},
                              {"class", answer},
                              {"name", name_of(answer)},
                              {"probability", probabilities[answer]},
                              {"probabilities", probabilities}}
                   .dump());
  } else if (job_.csv) {
    print_result(fmt::format("{},{},{},{:.6f}\n", csv_text(file, "./"), answer,
                             csv_text(name_of(answer), "'"), probabilities[answer]));
  } else {
    print_result(prediction_line(file, ranking, probabilities, name_of));
  }
}

void PredictionPrinter::print_blank(const Blank& blank, std::span<const float> logits) {
  const std::vector<float> probabilities = softmax(logits);
  // The model's table may have more rows than there are tokens.
  const Ints ranking = ranking_of(std::span(probabilities).first(job_.tokenizer->size()));
  const auto name_of = [&](int id) { return std::string(job_.tokenizer->token(id)); };
  if (!job_.json) return print_result(prediction_line(blank.text, ranking, probabilities, name_of));
  nlohmann::json tokens;
  for (const int id : std::span(ranking).first(5))
    tokens.push_back({{"id", id}, {"token", name_of(id)}, {"probability", probabilities[id]}});
  print_json(
      nlohmann::json{{"text", blank.text}, {"mask", blank.number}, {"tokens", tokens}}.dump());
}

void PredictionPrinter::print_json(const std::string& object) {
  print_result((has_printed_ ? ',' : '[') + object);
  has_printed_ = true;
}

void PredictionPrinter::finish() const {
  if (job_.json) print_result(has_printed_ ? "]\n" : "[]\n");
}

}  // namespace ddp

#include "app/output/report.h"

#include <openssl/evp.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "app/data/image_reader.h"
#include "app/settings/table.h"
#include "app/util/strings.h"
#include "engine/core/log.h"

namespace ddp {
namespace {

constexpr const char* kHead = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 960px; margin: 2em auto; padding: 0 1em }
h2 { font-size: 1.15em; margin: 1.8em 0 .3em }
p, figure { margin: .4em 0; overflow-wrap: anywhere }
pre { background: #8882; padding: .7em; white-space: pre-wrap; overflow-wrap: anywhere }
.row { display: flex; flex-wrap: wrap; gap: .5em 1em }
.c0 { color: #2878c8 } .c1 { color: #d86c00 } .c2 { color: #929 }
.chart { flex: 1 1 340px } .chart span { margin-left: .7em }
svg text { font-size: 12px; fill: currentColor } svg path { stroke: #8884 }
polyline { fill: none; stroke: currentColor; stroke-width: 2 } circle { fill: currentColor }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2em .55em; text-align: right; white-space: nowrap }
#confusion th { max-width: 9em; overflow: hidden; text-overflow: ellipsis }
#mistakes figure { width: 104px; font-size: 13px }
#mistakes img { width: 104px; height: 104px; object-fit: contain; image-rendering: pixelated }
.bar { display: flex; width: 320px; height: 1em } .bar div { background: currentColor }
</style>
)";

// Covers the values from `least` to `most` with about five round steps, none below `finest`.
struct Axis {
  Axis(double least, double most, double finest) {
    const double rough = std::max({(most - least) / 5, finest, std::abs(most) * 1e-4});
    const double power = std::pow(10, std::floor(std::log10(rough)));
    step = power * (rough > 5 * power ? 10 : rough > 2 * power ? 5 : rough > power ? 2 : 1);
    low = step * std::floor(least / step);
    steps = std::max(1, static_cast<int>(std::ceil((most - low) / step - 1e-9)));
  }

  double fraction(double value) const { return (value - low) / (step * steps); }

  double step;
  double low;
  int steps;
};

struct Chart {
  const char* title;
  // Each one's name, and its field. The style sheet has a colour for each of the first three.
  std::vector<std::pair<const char*, const char*>> curves;
};

using PointsByField = std::map<std::string, std::vector<std::pair<double, double>>>;

// Text that stays text, in an element or a quoted attribute.
std::string escaped(const std::string& text) {
  std::string safe;
  for (const char c : valid_utf8(text)) {
    const bool special = std::string_view("&<>\"'").find(c) != std::string_view::npos;
    safe += special ? fmt::format("&#{};", static_cast<int>(c)) : std::string(1, c);
  }
  return safe;
}

std::string inline_image(const std::string& png, const std::string& description) {
  std::string base64((png.size() + 2) / 3 * 4 + 1, '\0');
  base64.resize(EVP_EncodeBlock(reinterpret_cast<uint8_t*>(base64.data()),
                                reinterpret_cast<const uint8_t*>(png.data()),
                                static_cast<int>(png.size())));
  return fmt::format(R"(<img alt="{}" src="data:image/png;base64,{}">)", escaped(description),
                     base64);
}

// Draws in SVG, and leaves out curves without points. `unit` is what the x axis counts.
std::string line_chart(const Chart& chart, const char* unit, PointsByField& logged) {
  double least = INFINITY;
  double most = -INFINITY;
  double last = 0;
  for (const auto& [name, field] : chart.curves) {
    for (const auto& [when, value] : logged[field]) {
      least = std::min(least, value);
      most = std::max(most, value);
      last = std::max(last, when);
    }
  }
  if (least > most) return "";
  const Axis x_axis(0, last, 1);
  const Axis y_axis(least, most, 1e-3);
  const auto x = [&](double when) { return 55 + 390 * x_axis.fraction(when); };
  const auto y = [&](double value) { return 220 - 210 * y_axis.fraction(value); };

  std::string legend;
  std::string svg = fmt::format(R"(<text x="250" y="256" text-anchor="middle">{}</text>)", unit);
  for (int i = 0; i <= y_axis.steps; ++i) {
    const double value = y_axis.low + i * y_axis.step;
    svg += fmt::format(
        R"(<path d="M55 {0:.1f}H445"/><text x="48" y="{0:.1f}" dy="4" text-anchor="end">{1:.6g}</text>)",
        y(value), value);
  }
  for (int i = 0; i <= x_axis.steps; ++i) {
    svg += fmt::format(R"(<text x="{:.1f}" y="238" text-anchor="middle">{:.0f}</text>)",
                       x(i * x_axis.step), i * x_axis.step);
  }
  for (size_t colour = 0; colour < chart.curves.size(); ++colour) {
    const auto [name, field] = chart.curves[colour];
    const auto& values = logged[field];
    if (values.empty()) continue;
    std::string points;
    std::string dots;
    for (size_t i = 0; i < values.size(); i += 1 + values.size() / 1000) {
      const auto [when, value] = values[i];
      points += fmt::format("{:.1f},{:.1f} ", x(when), y(value));
      if (values.size() > 40) continue;
      dots += fmt::format(
          R"(<circle cx="{:.1f}" cy="{:.1f}" r="3"><title>{}, {} {:.0f}: {:.4f}</title></circle>)",
          x(when), y(value), name, unit, when, value);
    }
    svg += fmt::format(R"(<g class="c{}"><polyline points="{}"/>{}</g>)", colour, points, dots);
    legend += fmt::format(R"( <span class="c{}">&#9679; {}</span>)", colour, name);
  }
  return fmt::format(R"(<figure class="chart"><figcaption><b>{0}</b>{1}</figcaption>)"
                     R"(<svg viewBox="0 0 460 262" role="img" aria-label="{0}">{2}</svg></figure>)",
                     chart.title, legend, svg);
}

std::string end_mark(int64_t step) { return fmt::format("<!-- finished at step {} -->", step); }

std::string summary(const Report& report) {
  const ModelDescription& description = report.record.description;
  const std::vector<EpochMetrics>& metrics = report.metrics;
  const std::string steps = count_of(report.step, "step");
  std::string text =
      report.ranks.empty()
          ? fmt::format("It was still going after {}.", steps)
          : fmt::format("{} after {} on {}.", report.answers ? "Finished" : "Stopped", steps,
                        count_of(std::ssize(report.ranks), "rank"));
  if (!metrics.empty() && !metrics.back().terms.empty()) {
    text += " " + escaped(epoch_line(metrics.back())) + ".";
  } else if (!metrics.empty()) {
    text += fmt::format(
        " Test accuracy <b>{:.2f}%</b>, at {:.0f} samples a second ({}). The best model is epoch "
        "{}'s.",
        100 * metrics.back().test_accuracy, metrics.back().samples_per_second,
        escaped(metrics.back().device), best_of(metrics).epoch);
  }
  return fmt::format(
      "<title>ddp_mnist: {0}</title>\n<h1>ddp_mnist: {0}</h1>\n<p>{1}</p>\n"
      "<pre id=\"command\">{2}</pre>\n",
      escaped(description.model), text, escaped(report.command));
}

// Charts the lines of metrics.jsonl or steps.jsonl, with their field `unit` along the x axis.
std::string charts(const std::string& lines, const char* unit, const std::vector<Chart>& wanted) {
  PointsByField points;
  for (std::string_view rest = lines; !rest.empty();) {
    const auto fields = nlohmann::json::parse(take_line(rest), nullptr, /*allow_exceptions=*/false);
    if (!fields.contains(unit) || !fields[unit].is_number()) continue;
    for (const auto& [name, value] : fields.items()) {
      if (value.is_number()) points[name].emplace_back(fields[unit], value);
    }
  }
  std::string row;
  for (const Chart& chart : wanted) row += line_chart(chart, unit, points);
  return fmt::format("<div class=\"row\">{}</div>\n", row);
}

std::string all_charts(const Report& report) {
  const std::vector<Chart> of_images{
      {"Loss", {{"train", "train_loss"}, {"test", "test_loss"}, {"validation", "val_loss"}}},
      {"Accuracy", {{"train", ""}, {"test", "test_accuracy"}, {"validation", "val_accuracy"}}}};
  const std::vector<Chart> of_text{
      {"Masked-language loss", {{"train", "lm_loss"}, {"validation", "test_lm_loss"}}},
      {"Sentence-order loss", {{"train", "sop_loss"}, {"validation", "test_sop_loss"}}},
      {"Accuracy on masked tokens", {{"train", ""}, {"validation", "test_accuracy"}}}};
  const bool is_text = reads_text(report.record.description);
  const std::vector<Chart>& wanted = is_text ? of_text : of_images;
  return charts(metrics_lines(report.metrics), is_text ? "step" : "epoch", wanted) +
         charts(report.step_lines, "step", wanted);
}

// The test images that the model got wrong, the most confident first.
std::vector<int> wrong_answers(const Report& report) {
  const std::vector<Answer>& answers = report.answers.value();
  std::vector<int> wrong;
  for (int i = 0; i < std::ssize(answers); ++i) {
    if (answers[i].guess != report.test.all_labels()[i]) wrong.push_back(i);
  }
  std::ranges::stable_sort(wrong, std::greater(), [&](int i) { return answers[i].probability; });
  return wrong;
}

// All classes or, if they are too many for a table, those that take part in the most mistakes.
std::vector<int> classes_to_show(const Report& report) {
  constexpr size_t kMostShown = 50;
  std::vector<int> classes(report.record.description.classes);
  std::iota(classes.begin(), classes.end(), 0);
  std::vector<int> mistakes(classes.size());
  for (const int i : wrong_answers(report)) {
    ++mistakes[report.test.all_labels()[i]];
    ++mistakes[report.answers->at(i).guess];
  }
  std::ranges::stable_sort(classes, std::greater(), [&](int c) { return mistakes[c]; });
  classes.resize(std::min(classes.size(), kMostShown));
  std::ranges::sort(classes);
  return classes;
}

std::string confusion(const Report& report) {
  const ModelDescription& description = report.record.description;
  std::map<std::pair<int, int>, int> counts;  // by label and guess
  int most[2]{1, 1};                          // the largest counts off the diagonal, and on it
  for (size_t i = 0; i < report.answers->size(); ++i) {
    const std::pair cell(report.test.all_labels()[i], report.answers->at(i).guess);
    ++counts[cell];
    int& largest = most[cell.first == cell.second ? 1 : 0];
    largest = std::max(largest, counts[cell]);
  }
  const std::vector<int> classes = classes_to_show(report);
  const auto heading = [&](int c) {
    return fmt::format(R"(<th title="{0}">{0}</th>)", escaped(description.name_of(c)));
  };
  std::string table = "<tr><td></td>";
  for (const int guess : classes) table += heading(guess);
  for (const int label : classes) {
    table += "\n<tr>" + heading(label);
    for (const int guess : classes) {
      const int count = counts[{label, guess}];
      const bool right = label == guess;
      table += count == 0 ? "<td></td>"
                          : fmt::format(R"(<td style="background:{}{:02x}">{}</td>)",
                                        right ? "#2878c8" : "#d86c00",
                                        int64_t{150} * count / most[right ? 1 : 0], count);
    }
  }
  return fmt::format(
      "<h2>Confusion matrix</h2>\n<p>The final model on the test set. A row is the true class, and "
      "a column the answer.{}</p>\n"
      "<div class=\"scroll\"><table id=\"confusion\">{}</table></div>\n",
      std::ssize(classes) < description.classes
          ? " Only the classes with the most mistakes are shown."
          : "",
      table);
}

std::string mistakes(const Report& report) {
  constexpr size_t kShown = 24;
  const ModelDescription& description = report.record.description;
  std::vector<int> wrong = wrong_answers(report);
  wrong.resize(std::min(wrong.size(), kShown));
  std::string figures = wrong.empty() ? "<p>There are none.</p>" : "";
  ImageReader reader(report.test);
  for (const int i : wrong) {
    const auto [guess, probability] = report.answers->at(i);
    Image image = reader.read(i);
    const int shrink = 1 + std::max(image.height, image.width) / 200;
    image =
        resized(image, (image.height + shrink - 1) / shrink, (image.width + shrink - 1) / shrink);
    const std::string file =
        report.test_files.empty() ? "" : "<br>" + escaped(report.test_files[i]);
    figures += fmt::format(
        "<figure>{}<figcaption>said <b>{}</b>, {:.1f}%<br>is {} (#{}){}</figcaption></figure>\n",
        inline_image(png_of(image), fmt::format("test image {}", i)),
        escaped(description.name_of(guess)), 100 * probability,
        escaped(description.name_of(report.test.all_labels()[i])), i, file);
  }
  return fmt::format(
      "<h2>The most confident mistakes</h2>\n<div class=\"row\" id=\"mistakes\">{}</div>\n",
      figures);
}

std::string whole_time(const Report& report) {
  const double total = std::accumulate(report.seconds.begin(), report.seconds.end(), 0.0);
  if (total == 0) return "";
  std::string rows;
  for (size_t i = 0; i < report.seconds.size(); ++i) {
    rows += fmt::format(
        "<tr><td>{0}</td><td>{1:.2f}</td><td>{2:.0f}%</td><td><div class=\"bar\"><div class=\"c0\" "
        "style=\"width:{2:.1f}%\"></div></div></td>\n",
        TimeSplit::kNames[i], report.seconds[i], 100 * report.seconds[i] / total);
  }
  return fmt::format(
      "<h2>Where the time went</h2>\n<p>Rank 0 took {:.2f} seconds since the run was last started. "
      "Saving counts only while training waits for it.</p>\n<div class=\"scroll\"><table "
      "id=\"whole-time\"><tr><th>activity<th>seconds<th>share{}</table></div>\n",
      total, rows);
}

std::string times(const std::vector<RankTimes>& ranks) {
  if (ranks.empty() || ranks[0].compute == 0) return "";
  std::string rows;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const auto& [host, compute, communication, waiting] = ranks[rank];
    std::string cells;
    std::string bar;
    for (int colour = 0; const double seconds : {compute, communication, waiting}) {
      cells += fmt::format("<td>{:.3f}</td>", seconds);
      bar += fmt::format(R"(<div class="c{}" style="width:{:.1f}%"></div>)", colour,
                         100 * seconds / (compute + communication + waiting));
      ++colour;
    }
    rows += fmt::format("<tr><td>{}</td><td>{}</td>{}<td><div class=\"bar\">{}</div></td>\n", rank,
                        escaped(host), cells, bar);
  }
  return "<p>These are each rank's seconds in training steps. Communication is what backward did "
         "not hide, and waiting is for slower ranks.</p>\n<div class=\"scroll\"><table "
         "id=\"times\">"
         R"(<tr><th>rank<th>host<th class="c0">compute<th class="c1">communication<th class="c2">waiting)" +
         rows + "</table></div>\n";
}

}  // namespace

std::string report_page(const Report& report) {
  const bool has_answers = report.answers && !report.answers->empty();
  return kHead + summary(report) + all_charts(report) +
         (has_answers ? confusion(report) + mistakes(report) : "") +
         (report.answers ? end_mark(report.step) : "") + whole_time(report) + times(report.ranks) +
         "</html>\n";
}

bool is_a_report(const std::string& page) {
  return page.find("<title>ddp_mnist: ") != std::string::npos;
}

bool reports_end_at(const std::string& page, int64_t step) {
  return page.find(end_mark(step)) != std::string::npos;
}

}  // namespace ddp

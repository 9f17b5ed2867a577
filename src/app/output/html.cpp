#include "app/output/html.h"

#include <fmt/format.h>
#include <openssl/evp.h>

#include <algorithm>
#include <cmath>

#include "engine/core/text.h"

namespace ddp {
namespace {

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

}  // namespace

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

std::string line_chart(const std::string& title, const char* unit, std::vector<Curve> curves) {
  std::erase_if(curves, [](const Curve& curve) { return curve.points.empty(); });
  if (curves.empty()) return "";
  double least = INFINITY;
  double most = -INFINITY;
  double last = 0;
  for (const Curve& curve : curves) {
    for (const auto& [when, value] : curve.points) {
      least = std::min(least, value);
      most = std::max(most, value);
      last = std::max(last, when);
    }
  }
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
  for (const auto& [name, colour, values] : curves) {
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
                     title, legend, svg);
}

}  // namespace ddp

// The parts of which the report is made.
#pragma once

#include <string>
#include <vector>

namespace ddp {

// Text that stays text, in an element or a quoted attribute.
std::string escaped(const std::string& text);

// A PNG file as an element that needs no other file.
std::string inline_image(const std::string& png, const std::string& description);

struct Curve {
  std::string name;
  int colour;  // from 0 to 2, which the style sheet defines
  std::vector<std::pair<double, double>> points;
};

// As SVG. Curves without points are left out. `unit` is what their x counts.
std::string line_chart(const std::string& title, const char* unit, std::vector<Curve> curves);

}  // namespace ddp

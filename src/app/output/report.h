// report.html: one page that needs no other file, no network and no script.
#pragma once

#include "app/data/dataset.h"
#include "app/output/formats.h"
#include "engine/train/time_split.h"

namespace ddp {

struct Answer {
  int32_t guess;
  float probability;
};

struct Report {
  const RunRecord& record;
  const std::vector<EpochMetrics>& metrics;
  int64_t step;
  std::string command;
  std::vector<RankTimes> ranks;  // empty while the run is going
  std::array<double, TimeSplit::kActivities> seconds{};
  Dataset test{};
  std::span<const std::string> test_files{};     // empty where the images lie in arrays
  std::optional<std::vector<Answer>> answers{};  // of a finished run: one for each test image
  std::string step_lines{};                      // steps.jsonl
};

std::string report_page(const Report& report);

// Whether that page is of a run that finished at this step.
bool reports_end_at(const std::string& page, int64_t step);

// Whether a run wrote that page.
bool is_a_report(const std::string& page);

}  // namespace ddp

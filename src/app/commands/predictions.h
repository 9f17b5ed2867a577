// What `predict` prints.
#pragma once

#include "app/job/job.h"

namespace ddp {

// Prints each prediction as it comes: as a line, as a row of CSV or within one array of JSON.
class PredictionPrinter {
 public:
  explicit PredictionPrinter(const Job& job);

  void print_image(const std::string& file, std::span<const float> logits);
  void print_blank(const Blank& blank, std::span<const float> logits);
  void finish() const;

 private:
  void print_json(const std::string& object);

  const Job& job_;
  bool has_printed_ = false;
};

}  // namespace ddp

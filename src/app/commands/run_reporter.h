#pragma once

#include "app/job/job.h"
#include "app/output/report.h"
#include "engine/train/trainer.h"

namespace ddp {

// Tells the user how a run goes: by lines on the console, and at its end by report.html.
class RunReporter final : public Observer {
 public:
  // `folder` is null on all ranks but 0.
  RunReporter(const Job& job, const RunRecord& record, OutputFolder* folder)
      : job_(job), record_(record), folder_(folder) {}

  void on_logged_step(Trainer& trainer, const StepMetrics& metrics) override;
  void on_epoch(Trainer& trainer, const EpochMetrics& metrics) override;
  OutputVisitor last_test_visitor() override;
  void on_finish(Trainer& trainer) override;
  void on_stop(Trainer& trainer) override { save_report(trainer, std::nullopt); }

 private:
  void save_report(const Trainer& trainer, std::optional<std::vector<Answer>> answers) const;

  const Job& job_;
  const RunRecord& record_;
  OutputFolder* folder_;
  const Dataset& test_ = job_.images.test;  // empty for text
  bool has_tested_last_ = false;

  // The guess and its probability for each test image. A rank has zeros for the others' images.
  std::vector<float> own_answers_;
};

}  // namespace ddp

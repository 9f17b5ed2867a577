#pragma once

#include "app/commands/commands.h"
#include "app/output/report.h"
#include "app/tasks/classification.h"
#include "engine/core/log.h"
#include "engine/train/trainer.h"

namespace ddp {

// Tells the user how a run goes: by lines on the console, and by report.html.
class RunReporter final : public Observer {
 public:
  // `folder` is null on all ranks but 0.
  RunReporter(const Job& job, const RunRecord& record, OutputFolder* folder)
      : job_(job), record_(record), folder_(folder) {}

  // Where evaluations are far apart, the logged steps show how the run goes.
  void on_logged_step(Trainer& trainer, const StepMetrics& metrics) override {
    const RunPlan& plan = trainer.run().plan;
    renew_report(trainer);
    if (plan.steps_per_epoch == 0 || !trainer.replica().world.is_root()) return;
    note("step {} of {}, loss: {:.4f}{}", metrics.step, plan.schedule.total_steps,
         metrics.train_loss, terms_text(metrics.terms));
  }

  void on_epoch(Trainer& trainer, const EpochMetrics& metrics) override {
    renew_report(trainer);
    std::string line = epoch_line(metrics);
    if (job_.no_sync) line += fmt::format(", Drift: {:.4f}", drift(trainer.replica()));
    trainer.replica().world.on_root([&] { print_line(stdout, line); });
  }

  OutputVisitor last_test_visitor() override {
    has_tested_last_ = true;
    own_answers_.assign(2 * static_cast<size_t>(test_.count), 0);
    if (test_.count == 0) return {};
    return [this](size_t image, std::span<const float> logits) {
      const std::vector<float> probabilities = softmax(logits);
      const auto likeliest = std::ranges::max_element(probabilities);
      own_answers_[2 * image] = static_cast<float>(likeliest - probabilities.begin());
      own_answers_[2 * image + 1] = *likeliest;
    };
  }

  void on_finish(Trainer& trainer) override {
    World& world = trainer.replica().world;
    if (!has_tested_last_) {  // the run had finished before this start
      bool is_reported = false;
      world.on_root([&] { is_reported = reports_end_at(folder_->report(), trainer.run().step()); });
      if (world.max(is_reported ? 1 : 0) != 0) return;
      trainer.test(last_test_visitor());
    }
    if (!own_answers_.empty()) world.all_reduce(own_answers_);
    std::vector<Answer> answers(test_.count);
    for (size_t i = 0; i < answers.size(); ++i)
      answers[i] = {static_cast<int32_t>(own_answers_[2 * i]), own_answers_[2 * i + 1]};
    save_report(trainer, trainer.gather_times(), std::move(answers));
  }

  void on_stop(Trainer& trainer) override {
    if (job_.is_of_text()) save_for_transformers(trainer);
    save_report(trainer, trainer.gather_times());
    if (folder_ != nullptr) note("{}", trainer.times().line());
  }

 private:
  // The checkpoint is saved by now, so it is no failure if these files cannot be.
  void save_for_transformers(Trainer& trainer) const {
    try {
      trainer.save_weights(kStoppedModel);
      trainer.replica().world.on_root([&] { save_files(*folder_, job_, /*is_finished=*/false); });
    } catch (const SharedError& error) {
      if (folder_ != nullptr) note("warning: {}", error.what());
    }
  }

  void renew_report(Trainer& trainer) {
    constexpr double kSecondsApart = 5;
    if (trainer.run().steps_left() <= 0 ||
        (since_report_ && since_report_->seconds() < kSecondsApart))
      return;
    const TimeSplit::Interlude saving(trainer.times(), TimeSplit::saving);
    save_report(trainer, {});
    since_report_.emplace();
  }

  // A run does not fail for want of its report.
  void save_report(Trainer& trainer, const std::vector<RankTimes>& times,
                   std::optional<std::vector<Answer>> answers = {}) const {
    if (folder_ == nullptr) return;
    try {
      folder_->save_report(report_page({.record = record_,
                                        .metrics = trainer.run().metrics,
                                        .step = trainer.run().step(),
                                        .command = job_.command_line,
                                        .ranks = times,
                                        .seconds = trainer.times().seconds(),
                                        .test = test_,
                                        .test_files = job_.images.test_files,
                                        .answers = std::move(answers),
                                        .step_lines = folder_->step_lines()}));
    } catch (const Error& error) {
      note("warning: {}", error.what());
    }
  }

  const Job& job_;
  const RunRecord& record_;
  OutputFolder* folder_;
  const Dataset& test_ = job_.images.test;  // empty for text
  bool has_tested_last_ = false;
  std::optional<Stopwatch> since_report_;

  // The guess and its probability for each test image. A rank has zeros for the others' images.
  std::vector<float> own_answers_;
};

}  // namespace ddp

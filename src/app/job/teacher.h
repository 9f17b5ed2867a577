#pragma once

#include "app/job/class_matching.h"
#include "engine/train/replica.h"
#include "engine/train/task.h"

namespace ddp {

// The model of --teacher-model-file. All ranks make their calls to it together.
class Teacher {
 public:
  Teacher(World& world, const Settings& student);

  // For a new student: the teacher's kind of input, unless the flags give another. Where its file
  // leaves that open, the flags must say it.
  void lend_input(Settings& student) const;

  // Refuses a teacher of other classes. `order` is as match_classes() takes it.
  void fit_to(const ModelDescription& student, const Splits& data,
              const std::optional<std::string>& order);

  // Whether it has held out the same samples as the student, so that its test means something.
  bool can_be_tested(const ModelDescription& student, const Splits& data) const;
  const ModelDescription& description() const { return settings_.description; }

  // The sizes that only flags give it, and that the student does not take.
  const std::map<std::string, std::string>& own_sizes() const { return own_sizes_; }

  // Makes its weights the constants of the student's model, and tests it if `test` is given.
  // Returns a checksum of it.
  std::string load(const Replica& student, Loader* test);

 private:
  World& world_;
  std::string path_;
  Settings settings_;
  SavedModel saved_;
  ClassMatch classes_;
  std::map<std::string, std::string> own_sizes_;
};

}  // namespace ddp

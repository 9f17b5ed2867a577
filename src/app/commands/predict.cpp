#include "app/commands/commands.h"
#include "app/commands/predictions.h"
#include "app/data/bad_files.h"
#include "app/data/figure.h"
#include "app/data/image_walk.h"
#include "app/job/engine_config.h"
#include "app/tasks/images_of.h"
#include "app/util/parallel.h"
#include "app/util/strings.h"
#include "app/util/wording.h"
#include "engine/core/log.h"
#include "engine/core/progress.h"
#include "engine/train/evaluation.h"

namespace ddp {
namespace {

// A file as the model takes it.
struct InputImage {
  std::string file;
  Image image{};
  bool is_redrawn = false;
  std::string problem{};  // if it cannot be used

  void read(const ModelDescription& model) try {
    const Preprocessing to{.channels = model.input[0],
                           .height = model.input[1],
                           .width = model.input[2],
                           .crop_pct = model.crop_pct,
                           .is_bicubic = model.interpolation == "bicubic"};
    image = read_image(file, model.full_scale);
    if (model.figure_size != 0) {
      image = with_channels(std::move(image), to.channels);
      is_redrawn = image.height != to.height || image.width != to.width || is_on_paper(image);
    }
    image = is_redrawn ? as_figure(std::move(image), to.height, to.width, model.figure_size)
                       : preprocessed(std::move(image), to);
  } catch (const Error& error) {
    if (error.status != Status::bad_input) throw;
    problem = error.what();
  }
};

// A CPU takes several micro-batches of small images at once, since its threads are slow to turn
// from decoding to computing. A GPU would keep a recording for each such batch.
int64_t files_at_once(const Replica& replica, const Ints& input) {
  constexpr int64_t kLargestBatch = 1024;
  constexpr int64_t kUsualBytes = 4 << 20;
  const int64_t micro_batch = replica.model.evaluation_batch_size();
  const int64_t fitting = kUsualBytes / (micro_batch * input[0] * input[1] * input[2]);
  const int64_t micro_batches =
      replica.backend.device() == "cpu" ? std::max<int64_t>(fitting, 1) : 1;
  return std::min(micro_batches * micro_batch, kLargestBatch);
}

// Reads and classifies files a batch at a time, so that any number of them fit in memory.
class FileClassifier {
 public:
  FileClassifier(const Job& job, const Replica& replica, PredictionPrinter& printer, int64_t total)
      : job_(job), replica_(replica), printer_(printer), total_(total) {}

  void add(const std::string& file) {
    batch_.push_back({file});
    if (std::ssize(batch_) == batch_size_) classify_batch();
  }

  // The final error names only the first few, so the others are named at once.
  void note_problem(const std::string& problem) {
    if (problems_ >= BadFiles::kMostNamed) note("warning: {}", problem);
    bad_.add(problems_++, "{}", problem);
  }

  void finish() {
    classify_batch();
    progress_.erase();
    if (redrawn_ > kMostNotes) note("{} more were redrawn too", redrawn_ - kMostNotes);
    printer_.finish();
    bad_.throw_if_any();
  }

 private:
  static constexpr int64_t kMostNotes = 10;

  void classify_batch() {
    const ModelDescription& model = job_.description;
    in_parallel(batch_.size(), [&](size_t i) { batch_[i].read(model); });
    done_ += std::ssize(batch_);
    progress_.erase();
    for (const InputImage& input : batch_) {
      if (!input.problem.empty()) note_problem(input.problem);
      if (input.is_redrawn && ++redrawn_ <= kMostNotes) {
        note("{} is redrawn to look like {}. To only resize it, add --as-is", printable(input.file),
             model.dataset);
      }
    }
    std::erase_if(batch_, [](const InputImage& input) { return !input.problem.empty(); });
    if (!batch_.empty()) {
      ImageLoader loader(replica_.backend, images_of(batch_as_data(), model));
      evaluate(replica_, *job_.task, loader, {.observe = [&](int i, std::span<const float> logits) {
                 printer_.print_image(batch_[i].file, logits);
               }});
    }
    batch_.clear();
    progress_.show(done_, total_);
  }

  Dataset batch_as_data() const {
    const Ints& input = job_.description.input;
    Dataset data{.height = input[1], .width = input[2], .channels = input[0]};
    data.set_labels(std::vector<int32_t>(batch_.size()));
    uint8_t* pixels = data.allocate_pixels();
    for (const InputImage& each : batch_) pixels = std::ranges::copy(each.image.pixels, pixels).out;
    return data;
  }

  const Job& job_;
  const Replica& replica_;
  PredictionPrinter& printer_;
  int64_t batch_size_ = files_at_once(replica_, job_.description.input);
  std::vector<InputImage> batch_;
  Progress progress_{"Classifying"};
  int64_t total_;
  int64_t done_ = 0;
  int64_t redrawn_ = 0;
  size_t problems_ = 0;
  BadFiles bad_;
};

// It also tells of what is left out.
int64_t count_images(const Texts& paths) {
  int64_t total = 0;
  for (const std::string& path : paths) {
    int64_t images = 0;
    int64_t others = 0;
    std::string first_other;
    const auto note_other = [&](const File& file) {
      if (others++ == 0) first_other = file.shown();
    };
    walk_images({path},
                {.image = [&](const std::string& /*path*/) { ++images; }, .ignored = note_other});
    if (others > 0)
      note("ignored hidden folders and files without the suffix of an image: {} in all, such as {}",
           others, first_other);
    if (images == 0) note("warning: no image was found in {}", printable(path));
    total += images;
  }
  if (total == 0)
    throw bad_input("there is no image to classify. Check the folder's name and its permissions.");
  return total;
}

}  // namespace

void predict(const Job& job) {
  const int64_t images = job.is_of_text() ? 0 : count_images(job.operands);
  World alone({}, {.wording = flag_wording()}, nullptr);
  Device device = open_device(alone, job);
  const Replica replica = device.replica();
  load_first_weights(job, replica);

  PredictionPrinter printer(job);
  if (job.is_of_text()) {
    evaluate(replica, *job.task, *make_test_loader(replica, job),
             {.observe = [&](int i, std::span<const float> logits) {
               printer.print_blank(job.blanks[i], logits);
             }});
    return printer.finish();
  }
  FileClassifier classifier(job, replica, printer, images);
  walk_images(job.operands,
              {.image = [&](const std::string& file) { classifier.add(file); },
               .bad_folder = [&](const Error& error) { classifier.note_problem(error.what()); }});
  classifier.finish();
}

}  // namespace ddp

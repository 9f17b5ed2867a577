#include "app/data/figure.h"
#include "app/job/inputs.h"
#include "app/job/model_file.h"
#include "app/job/pretrained.h"
#include "app/job/steps.h"
#include "app/job/unseen_test_set.h"
#include "app/tasks/parameters_of.h"
#include "app/util/strings.h"
#include "engine/core/log.h"

namespace ddp {
namespace {

bool on_any_rank(World& world, bool holds) { return world.max(holds ? 1 : 0) != 0; }

// Where --data_dir has no images, refuses to download a data set that the user cannot have meant.
void require_meant_images(const Job& job, const Request& reading) {
  const SavedModel& saved = *job.first_weights;
  if (job.description.dataset == kOwnData && data_source(reading).needs_download()) {
    throw bad_input(
        "the model was trained on your own files, and {} has none. Name them with --data_dir.",
        job.data_dir);
  }
  const bool is_its_data_set =
      saved.is_ours() && saved.description->dataset == reading.description.dataset;
  if (job.resumes() || is_its_data_set) return;
  refuse_needless_download(reading, saved.description ? printable(job.weights_name) : "");
}

// Whether the run keeps a head that is larger than its labels need.
bool keeps_spare_classes(const SavedModel& saved, const Splits& data) {
  return saved.is_ours() && saved.description->class_names.empty() && data.class_names.empty() &&
         data.classes() <= saved.description->classes;
}

Partition split_for_validation(const Splits& data, const Recipe& recipe) {
  const int count = data.train.count;
  if (recipe.val_split == 0) return {file_order(count), {}};
  const auto wanted = static_cast<int>(std::lround(recipe.val_split * count));
  if (wanted == 0 || wanted == count) {
    throw bad_input(
        "--val-split {} holds out {} of the {} training images. Leave some in each part.",
        recipe.val_split, wanted, count);
  }
  if (data.validation_samples.empty()) return hold_out_by_position(wanted, count, recipe.seed);
  Partition parts{.train = {}, .held_out = data.validation_samples};
  std::ranges::set_difference(file_order(count), parts.held_out, std::back_inserter(parts.train));
  return parts;
}

// Tells of the smallest and the largest class among those that are trained on, and weighs them.
void weigh_classes(Job& job, bool is_root) {
  Dataset& train = job.images.train;
  std::map<int32_t, int64_t> sizes;
  for (const int32_t sample : job.partition.train) ++sizes[train.all_labels()[sample]];
  const auto size_of = [](const auto& entry) { return entry.second; };
  const auto smallest = *std::ranges::min_element(sizes, {}, size_of);
  const auto largest = *std::ranges::max_element(sizes, {}, size_of);
  const bool is_balanced = job.recipe.class_weights == "balanced";
  if (is_root) {
    note("classes: the smallest, {}, has {}, and the largest, {}, has {}{}",
         printable(job.description.name_of(smallest.first)),
         count_of(smallest.second, "training image"),
         printable(job.description.name_of(largest.first)), largest.second,
         !is_balanced && !job.resumes() && largest.second >= 3 * smallest.second
             ? ". With --class-weights balanced, all would count alike"
             : "");
  }
  if (!is_balanced) return;
  train.class_weights.resize(train.classes);
  for (const auto& [label, size] : sizes) {
    train.class_weights[label] = static_cast<float>(static_cast<double>(job.samples) /
                                                    static_cast<double>(std::ssize(sizes) * size));
  }
}

// The size of a figure in the model's data, if that is one of the catalogue's sets of figures; else
// 0. In other data, the size and the place of a figure may be what tells its class.
double size_of_figures(const Job& job) {
  const ModelDescription& model = job.description;
  if (model.input[0] != 1) return 0;
  const bool is_named = job.is_given(Flag::dataset);
  if (!is_named && job.first_weights->description)
    return model.dataset == kOwnData || !model.class_names.empty() ? 0 : model.figure_size;
  if (model.figure_size != 0) return model.figure_size;
  const bool has_mnists_shape = !job.is_given(Flag::image_size) && model.classes == 10;
  return model.dataset == "mnist" && (is_named || has_mnists_shape) ? kMnistFigureSize : 0;
}

}  // namespace

// Reads the data set with the channels that the first weights want, and holds out no image that
// they were trained on.
void open_images(World& world, Job& job) {
  const SavedModel& saved = *job.first_weights;
  world.together([&] {  // first, since reading may take long
    if (job.trains()) return check_model(job.description, job.recipe);
    require_stated_input(saved, job, job.description, job.weights_name, world.is_root());
  });
  const bool wants_own = job.description.dataset == kOwnData;
  Request reading = job;  // how the files are read, which need not be how the model is saved
  if (wants_own) {
    reading.description.dataset = ModelDescription().dataset;
    reading.origins.erase(Flag::dataset);
  }
  world.on_root([&] { require_meant_images(job, reading); });
  Splits& data = job.images;
  data = load_data(world, reading);

  // Three things show only now, and each has the data read again. All ranks must agree on them,
  // although their data and their memory may differ.
  const Ints input = data.train.input();
  const int wanted =
      saved.description ? 0 : channels_of(saved.weights, job.description, input[1] * input[2]);
  const auto other_channels = static_cast<int>(world.max(wanted == input[0] ? 0 : wanted));
  if (other_channels != 0) reading.description.input = {other_channels, input[1], input[2]};

  reading.stream = on_any_rank(world, data.train.is_streamed);

  // A model's hold-out by position binds only the data that it was trained on.
  const bool binds =
      saved.is_ours() && job.description.hold_out == "position" && !job.is_given(Flag::hold_out);
  const bool is_new_data = on_any_rank(
      world, binds && world.is_root() && is_of_other_data(saved, job.weights_name, data));
  if (is_new_data) job.description.hold_out = reading.description.hold_out = "name";
  const bool splits_anew = is_new_data && (data.holds_out_test_set || job.recipe.val_split != 0);
  if (splits_anew && world.is_root())
    note("the data is new to the model, so it is read again to hold samples out by name");

  if (on_any_rank(world,
                  other_channels != 0 || reading.stream != data.train.is_streamed || splits_anew)) {
    data = {};  // so that it is never in memory twice
    data = load_data(world, reading);
  }
  world.on_root([&] {
    if (saved.is_ours() && !is_new_data)
      require_unseen_test_set(*saved.description, job.weights_name, data, job);
    if (!wants_own || data.is_users_own) return;
    note(
        "warning: the model was trained on other files than this data set. Name them with "
        "--data_dir");
  });
}

// The recipe gets rank 0's absolute paths, so that it can be repeated from any folder.
void open_teacher(World& world, Job& job) {
  Recipe& recipe = job.recipe;
  if (recipe.teacher_model_file.empty()) return;
  job.teacher = std::make_unique<Teacher>(world, job);
  recipe.teacher_model_file = absolute_model_name(recipe.teacher_model_file);
  if (names_folder(recipe.teacher_model)) recipe.teacher_model = fs::absolute(recipe.teacher_model);
  world.broadcast(recipe.teacher_model);
  world.broadcast(recipe.teacher_model_file);
}

// What DeiT's scripts do for --aa noaug. A model's file knows its own input.
void take_deits_pipeline(Job& job) {
  if (job.aa != "noaug") return;
  take_defaults(job, {{"--augment", "rrc,flip"}, {"--train-interpolation", "bilinear"}});
  if (job.first_weights->description) return;
  take_defaults(job, {{"--interpolation", "bicubic"},
                      {"--mean", "0.485,0.456,0.406"},
                      {"--std", "0.229,0.224,0.225"}});
  ModelDescription& description = job.description;
  if (description.image_size.empty()) description.image_size = {224, 224};
  description.input = {3, description.image_size[0], description.image_size[1]};
}

void take_defaults_of_random_crops(Job& job) {
  if (!job.recipe.crops_and_resizes()) return;
  job.stream = true;
  if (job.description.crop_pct == 0 && !job.first_weights->is_pretrained && !job.resumes())
    job.description.crop_pct = 0.875;
}

void fit_run_to_images(World& world, Job& job) {
  const SavedModel& saved = *job.first_weights;
  const Splits& data = job.images;
  ModelDescription& model = job.description;
  if (saved.description && !keeps_spare_classes(saved, data) && !job.is_given(Flag::classes))
    model.classes = 0;
  if (data.is_users_own && !job.resumes() && !job.is_given(Flag::dataset)) model.dataset = kOwnData;
  world.together([&] {
    // Made-up images that stand in for a download cannot be compared with the checkpoint's.
    const bool is_unknown = data.is_stand_in && job.resumes();
    job.fingerprint = is_unknown ? job.start->saved_record().data : fingerprint(data);
    job.start->require_same_data(job.fingerprint, job.data_dir, data);
    fit_to_data(model, data);
    remember_training_set(model.trained_on, data, job.resumes());
    if (job.teacher)
      job.teacher->fit_to(model, data, job.resumes() ? model.class_order : given_class_order(job));
    job.partition = split_for_validation(data, job.recipe);
    job.samples = std::ssize(job.partition.train);
    weigh_classes(job, world.is_root());
  });
}

void fit_test_set_to_model(World& world, Job& job) {
  Splits& data = job.images;
  ModelDescription& model = job.description;
  ClassMatch match;
  world.together([&] {
    match = match_classes(*job.first_weights, model, data, data.classes(), given_class_order(job));
    match.require_certain(job.weights_name);
  });
  if (world.is_root() && !match.remark.empty()) note("{}", match.remark);
  if (world.is_root() && !match.is_by_name && !data.class_names.empty() &&
      model.classes > std::ssize(data.class_names)) {
    note(
        "warning: the model does not name its {} classes, so these {} are taken for its first ones",
        model.classes, data.class_names.size());
  }
  world.together([&] {
    renumber_classes(data, match, model);
    job.fingerprint = fingerprint(data);
    fit_to_data(model, data);
  });
  job.samples = data.test.count;
}

void take_input_from_weights(World& world, Job& job) {
  world.together([&] { complete_description(job.description, job.first_weights->weights); });
  const double figure_size = size_of_figures(job);
  if (job.as_is && figure_size == 0 && world.is_root())
    note("warning: --as-is has no effect, as nothing is redrawn for this model");
  job.description.figure_size = job.as_is ? 0 : figure_size;
}

void check_input_to_classify(World& world, Job& job) {
  world.on_root([&] {
    require_stated_input(*job.first_weights, job, job.description, job.weights_name, true);
    if (const int channels = job.description.input[0]; channels != 1 && channels != 3) {
      throw bad_input(
          "the model takes {} channels, which no image file has. Use `eval` on IDX files.",
          channels);
    }
  });
  // Folders are listed only as they are classified.
  const bool has_folder =
      std::ranges::any_of(job.operands, [](const Text& name) { return is_a_folder(name); });
  job.samples = has_folder ? INT_MAX : std::ssize(job.operands);
}

}  // namespace ddp

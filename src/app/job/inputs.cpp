#include "app/job/inputs.h"

#include <libdeflate.h>
#include <sys/stat.h>

#include <algorithm>
#include <sstream>

#include "app/data/synthetic.h"
#include "app/settings/table.h"
#include "app/util/strings.h"
#include "engine/core/log.h"

namespace ddp {
namespace {

// Whether the data set is meant by its name, whatever other files --data_dir holds.
bool is_chosen(const Settings& settings) {
  const std::string& name = settings.description.dataset;
  const bool is_runs_own = settings.origin(Flag::dataset) == Origin::checkpoint &&
                           path_exists(fs::path(settings.data_dir) / name);
  return is_runs_own || settings.is_given(Flag::dataset) || settings.command == Command::download ||
         name != ModelDescription().dataset;
}

ReadOptions read_options(const Settings& settings) {
  const ModelDescription& description = settings.description;
  return {.image_size = description.image_size,
          .label_column = settings.label_column,
          .subset = settings.subset,
          .testing = settings.command == Command::eval,
          .scores_all = settings.score_all,
          .class_order = description.class_order,
          .channels = description.input.empty() ? 0 : description.input[0],
          .full_scale = description.full_scale,
          .crop_pct = description.crop_pct,
          .is_bicubic = description.interpolation == "bicubic",
          .stream = settings.stream,
          .holds_out_by_position = description.hold_out == "position",
          .val_split = settings.trains() ? settings.recipe.val_split : 0,
          .seed = settings.recipe.seed,
          .trained_on = description.trained_on};
}

// Only one rank of a node looks, as a shared file system answers slowly.
// One rank at a time downloads, and then all look again: those that share its folder are served.
// A job that writes nothing does not download, and returns false if it would have to.
bool download_where_missing(World& world, const DataSource& source, const Settings& settings) {
  const bool looks = ranks_sharing(world, identity_of_data(settings))[0] == world.rank();
  for (int first_untried = 0;;) {
    bool lacking = false;
    world.together_patiently(
        [&] { lacking = looks && world.rank() >= first_untried && source.needs_download(); });
    const int lowest =
        world.size() - static_cast<int>(world.max(lacking ? world.size() - world.rank() : 0));
    if (lowest == world.size()) return true;
    world.together_patiently([&] {
      if (world.rank() != lowest) return;
      if (settings.data_dir.find_first_of("*{") != std::string::npos &&
          !fs::exists(settings.data_dir)) {
        throw bad_input("the --data_dir {} is a pattern. Name the folder that holds those files.",
                        printable(settings.data_dir));
      }
      if (settings.is_given(Flag::data_dir) && !is_chosen(settings) &&
          !fs::exists(settings.data_dir)) {
        note(
            "warning: the --data_dir {} does not exist, so the data is {}. If you meant your own, "
            "check the path",
            printable(settings.data_dir), settings.description.dataset);
      }
      if (settings.command == Command::eval && settings.is_given(Flag::data_dir) &&
          !settings.is_given(Flag::dataset) && source.has_users_files()) {
        throw bad_input(
            "{0} holds other files than the model's data set, {1}. Make their own folder the "
            "--data_dir, or add --dataset {1} to download that.",
            printable(settings.data_dir), settings.description.dataset);
      }
      if (!settings.writes_nothing()) source.download();
    });
    if (settings.writes_nothing()) return false;
    first_untried = lowest + 1;
  }
}

// The images have MNIST's shape. For any other they are streamed, and resized a batch at a time.
Splits made_up_data(World& world, const ReadOptions& wanted) {
  Splits data = load_once_a_node(world, kSynthetic, synthetic_data);
  for (Dataset* part : {&data.train, &data.test}) {
    const Preprocessing to =
        wanted.preprocessing(std::max(wanted.channels, 1), part->height, part->width);
    const bool is_reshaped = part->input() != Ints{to.channels, to.height, to.width};
    part->is_streamed = wanted.stream || wanted.crop_pct != 0 || is_reshaped;
    part->preprocessing = to;
  }
  return data;
}

uint32_t crc_of(const Dataset& data, uint32_t crc) {
  if (data.count == 0) return crc;
  if (data.pixel_count() > 0) crc = libdeflate_crc32(crc, data.pixels.get(), data.pixel_count());
  return libdeflate_crc32(crc, data.labels.get(), data.count * sizeof(int32_t));
}

}  // namespace

std::string identity_of_data(const Settings& settings) {
  struct stat folder {};
  const bool exists = stat(settings.data_dir.c_str(), &folder) == 0;
  std::error_code unknown;
  return fmt::format("{} {} {} {} {} {} {} {} {} {}", folder.st_dev, folder.st_ino,
                     exists ? "" : printable(fs::absolute(settings.data_dir, unknown).string()),
                     settings.description.image_size, settings.description.class_order,
                     settings.label_column, settings.subset, settings.description.crop_pct,
                     settings.description.interpolation, settings.stream);
}

DataSource data_source(const Settings& settings) {
  const std::string& name = settings.description.dataset;
  const auto known = catalogue();
  if (!known.contains(name)) {
    throw SharedError(
        bad_input("there is no data set named '{}'. Choose one with --dataset.", name));
  }
  CatalogueEntry entry = known.at(name);
  if (!settings.mirror.empty()) entry.mirrors = settings.mirror;
  return {settings.data_dir, name, entry, read_options(settings), is_chosen(settings)};
}

void refuse_needless_download(const Request& request, const std::string& sign) {
  const ModelDescription& description = request.description;
  if (request.is_given(Flag::dataset) || description.dataset != ModelDescription().dataset) return;
  Texts signs = sign.empty() ? Texts() : Texts{sign};
  if (!is_for_mnist(description) && request.command != Command::download)
    signs.push_back("--model " + description.model);
  for (const Flag flag :
       {Flag::classes, Flag::image_size, Flag::crop_pct, Flag::class_order, Flag::subset,
        Flag::label_column, Flag::stream, Flag::aa, Flag::teacher_model_file}) {
    if (request.chosen.contains(flag)) signs.push_back(row_of(flag).flag());
  }
  if (request.repeats_own_data) signs.emplace_back("a recipe for your own files");
  if (request.recipe.crops_and_resizes()) signs.emplace_back("--augment rrc");
  if (description.mean.size() > 1) signs.emplace_back("a --mean for colours");
  if (signs.empty() || !data_source(request).needs_download()) return;
  throw bad_input(
      "there are no images in {}, and a job with {} is not taken to mean MNIST. Check --data_dir; "
      "to download a data set there, name it, as in --dataset mnist.",
      printable(request.data_dir), signs[0]);
}

Splits load_data(World& world, const Settings& settings) {
  const ModelDescription& description = settings.description;
  Splits data;
  if (description.dataset == kSynthetic) {
    ReadOptions wanted = read_options(settings);
    if (!description.input.empty())
      wanted.image_size = {description.input[1], description.input[2]};
    data = made_up_data(world, wanted);
    data.remarks = {"data: synthetic, of MNIST's shape"};
  } else if (const DataSource source = data_source(settings);
             download_where_missing(world, source, settings)) {
    data = load_once_a_node(world, identity_of_data(settings), [&] { return source.load(); });
  } else {
    ReadOptions wanted = read_options(settings);
    if (description.dataset == "cifar10" && wanted.channels == 0) wanted.channels = 3;
    if (description.dataset == "cifar10" && wanted.image_size.empty()) wanted.image_size = {32, 32};
    data = made_up_data(world, wanted);
    data.is_stand_in = true;
    data.remarks = {fmt::format("data: made up, until {} is downloaded", description.dataset)};
  }
  for (const std::string& remark : data.remarks) {
    if (world.is_root()) note("{}", remark);
  }
  return data;
}

std::string fingerprint(const Splits& data) {
  return fmt::format(
      "{}+{} images, {}crc32 {:08x}", data.train.count, data.test.count,
      data.train.is_streamed ? kStreamed : "",
      crc_of(data.validation,
             crc_of(data.test, crc_of(data.train, data.train.is_streamed ? data.listing : 0))));
}

void require_same_on_all_ranks(World& world, const std::string& lines) {
  std::string roots_lines = lines;
  world.broadcast(roots_lines);
  world.together([&] {
    std::istringstream own(lines);
    std::istringstream roots(roots_lines);
    for (std::string here, there; std::getline(own, here) && std::getline(roots, there);) {
      if (here == there) continue;
      throw bad_input(
          "it has {} where rank 0 has {}. Give all ranks the same program, flags and data.", here,
          there);
    }
  });
}

}  // namespace ddp

#include "cli/inputs.h"

#include <libdeflate.h>
#include <sys/stat.h>

#include <algorithm>
#include <sstream>

#include "cli/node_data.h"
#include "data/synthetic.h"
#include "util/log.h"

namespace ddp {
namespace {

// One rank at a time downloads, and then all look again: those that share its folder are served.
void download_where_missing(World& world, const DataSource& source) {
  for (int turn = 0;;) {
    const bool lacking = world.rank() >= turn && source.needs_download();
    const int lowest =
        world.size() - static_cast<int>(world.max(lacking ? world.size() - world.rank() : 0));
    if (lowest == world.size()) return;
    world.together_patiently([&] {
      if (world.rank() == lowest) source.download();
    });
    turn = lowest + 1;
  }
}

uint32_t crc_of(const Dataset& data, uint32_t crc) {
  crc = libdeflate_crc32(crc, data.pixels.get(), data.pixel_count());
  return libdeflate_crc32(crc, data.labels.get(), data.count * sizeof(int32_t));
}

}  // namespace

DataSource data_source(const Options& options) {
  const std::string& name = options.description.dataset;
  const auto known = catalogue();
  if (!known.contains(name)) {
    throw SharedError(
        bad_input("there is no data set named '{}'. Choose one with --dataset.", name));
  }
  CatalogueEntry entry = known.at(name);
  if (!options.mirrors.empty()) entry.mirrors = options.mirrors;
  return {options.data_dir,
          name,
          entry,
          {options.description.image_size, options.label_column, options.subset,
           options.command == Command::eval, options.description.class_order,
           options.description.input.empty() ? 0 : options.description.input[0],
           options.description.full_scale}};
}

Splits load_data(World& world, const Options& options) {
  const ModelDescription& description = options.description;
  Splits data;
  if (description.dataset == kSynthetic) {
    data = load_once_a_node(world, kSynthetic, synthetic_data);
    data.remarks = {"data: synthetic, of MNIST's shape"};
  } else {
    const DataSource source = data_source(options);
    download_where_missing(world, source);
    struct stat folder {};
    stat(options.data_dir.c_str(), &folder);
    const std::string identity =
        fmt::format("{} {} {} {} {}", folder.st_dev, folder.st_ino, description.image_size,
                    options.label_column, options.subset);
    data = load_once_a_node(world, identity, [&] { return source.load(); });
  }
  for (const std::string& remark : data.remarks) {
    if (world.is_root()) note("{}", remark);
  }
  return data;
}

std::string fingerprint(const Splits& data) {
  return fmt::format("{}+{} images, crc32 {:08x}", data.train.count, data.test.count,
                     crc_of(data.test, crc_of(data.train, 0)));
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

#include "app/data/image_walk.h"

#include "app/data/formats/format.h"

namespace ddp {
namespace {

// NOLINTNEXTLINE(misc-no-recursion)
void walk_folder(const File& folder, std::vector<fs::path> above, const ImageVisitor& visit) {
  std::vector<File> entries;
  try {
    const auto is_this = [&](const fs::path& other) { return are_one_file(other, folder.path()); };
    if (std::ranges::any_of(above, is_this))
      throw bad_input("{} is a link that makes a loop. Remove it.", folder.shown());
    entries = folder.entries_with_hidden();
  } catch (const Error& error) {
    return visit.bad_folder(error);
  }
  above.emplace_back(folder.path());
  for (const File& entry : entries) {
    const bool is_hidden = entry.name().starts_with('.');
    if (entry.is_folder()) {
      is_hidden ? visit.ignored(entry) : walk_folder(entry, above, visit);
    } else if (is_image(entry.name())) {
      visit.image(entry.path());
    } else if (!is_hidden) {
      visit.ignored(entry);
    }
  }
}

}  // namespace

void walk_images(const std::vector<std::string>& paths, const ImageVisitor& visit) {
  for (const std::string& path : paths) {
    if (is_a_folder(path)) {
      walk_folder(File(path), {}, visit);
    } else {
      visit.image(path);
    }
  }
}

}  // namespace ddp

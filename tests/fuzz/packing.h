// Small files of the formats that the product only reads.
#pragma once

#include <archive.h>
#include <archive_entry.h>

#include <memory>
#include <string>
#include <vector>

namespace ddp {

// Each member's name and content. One that starts with "-> " makes a link.
using Members = std::vector<std::pair<std::string, std::string>>;

// `suffix` is such as ".zip" or ".tar.gz", and `options` are libarchive's.
inline std::string archive_of(const Members& members, const char* suffix,
                              const char* options = "") {
  std::string packed;
  const std::unique_ptr<archive, decltype(&archive_write_free)> writer(archive_write_new(),
                                                                       archive_write_free);
  archive_write_set_format_filter_by_ext(writer.get(), (std::string("a") + suffix).c_str());
  archive_write_set_options(writer.get(), options);
  archive_write_set_bytes_in_last_block(writer.get(), 1);
  const auto append = [](archive*, void* to, const void* bytes, size_t size) {
    static_cast<std::string*>(to)->append(static_cast<const char*>(bytes), size);
    return static_cast<la_ssize_t>(size);
  };
  archive_write_open(writer.get(), &packed, nullptr, append, nullptr);
  for (const auto& [name, content] : members) {
    const std::unique_ptr<archive_entry, decltype(&archive_entry_free)> entry(archive_entry_new(),
                                                                              archive_entry_free);
    const bool is_link = content.starts_with("-> ");
    archive_entry_set_pathname(entry.get(), name.c_str());
    archive_entry_set_filetype(entry.get(), is_link ? AE_IFLNK : AE_IFREG);
    archive_entry_set_size(entry.get(), is_link ? 0 : std::ssize(content));
    if (is_link) archive_entry_set_symlink(entry.get(), &content[3]);
    archive_write_header(writer.get(), entry.get());
    if (!is_link) archive_write_data(writer.get(), content.data(), content.size());
  }
  archive_write_close(writer.get());
  return packed;
}

// `shape` is such as "2, 3".
inline std::string npy_of(const std::string& type, const std::string& shape,
                          const std::string& elements) {
  const std::string header =
      "{'descr': '" + type + "', 'fortran_order': False, 'shape': (" + shape + "), }\n";
  return std::string("\x93NUMPY\1") + '\0' + static_cast<char>(header.size()) + '\0' + header +
         elements;
}

}  // namespace ddp

#include "data/hub.h"

#include <unistd.h>

#include <algorithm>
#include <regex>
#include <sstream>

#include "data/download.h"
#include "data/http.h"
#include "util/error.h"
#include "util/log.h"
#include "util/text.h"

namespace ddp {
namespace {

std::string variable_or(const char* name, const std::string& otherwise = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != 0 ? value : otherwise;
}

// Python expands a leading ~, which a job script's quotes leave alone.
fs::path folder_or(const char* name, const fs::path& otherwise) {
  const std::string folder = variable_or(name, otherwise);
  return folder.starts_with("~/") ? variable_or("HOME") + folder.substr(1) : folder;
}

std::string first_word(const std::string& text) {
  std::string word;
  std::istringstream(text) >> word;
  return word;
}

bool is_there(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(path, unreadable);
}

// Only such a name from the hub becomes part of a path.
bool is_hash(const std::string& text) {
  return !text.empty() && text.size() <= 64 &&
         std::ranges::all_of(text, [](uint8_t c) { return std::isalnum(c) != 0 || c == '-'; });
}

class HubModel {
 public:
  explicit HubModel(const std::string& model) {
    std::smatch parts;
    if (model.size() > 300 ||
        !std::regex_match(model, parts,
                          std::regex(R"(hf.hub:(\w[\w.-]*)/(\w[\w.-]*)(?:@(\w[\w.-]*))?)"))) {
      throw bad_input(
          "{} names no model. Write hf-hub:OWNER/NAME, such as hf-hub:timm/resnet18.a1_in1k.",
          printable(model));
    }
    name_ = fmt::format("{}/{}", parts.str(1), parts.str(2));
    if (parts[3].matched) revision_ = parts[3];
    folder_ = folder_or("HF_HUB_CACHE", folder_or("HUGGINGFACE_HUB_CACHE", home_ / "hub")) /
              fmt::format("models--{}--{}", parts.str(1), parts.str(2));
  }

  const fs::path& folder() const { return folder_; }

  fs::path cached(const std::string& file) const {
    const fs::path ref = folder_ / "refs" / revision_;
    return folder_ / "snapshots" / (is_there(ref) ? first_word(read_file(ref)) : revision_) / file;
  }

  // The cache gets the blob, then the link to it and then the revision, so it is whole at any time.
  // Returns the hub's refusal, if any.
  HttpAnswer download(const std::string& file) const {
    std::string endpoint = variable_or("HF_ENDPOINT", "https://huggingface.co");
    if (endpoint.ends_with('/')) endpoint.pop_back();
    const long patience =
        std::max(std::atol(variable_or("HF_HUB_DOWNLOAD_TIMEOUT", "10").c_str()), 1L);
    const HttpRequest request{fmt::format("{}/{}/resolve/{}/{}", endpoint, name_, revision_, file),
                              file,
                              {},
                              token(),
                              patience};
    note("downloading {}", printable(request.url));
    HttpAnswer answer = http_get(request);
    if (!answer.error.empty()) return answer;
    const std::string commit = answer.headers["x-repo-commit"];
    const std::string blob = tag_of(answer);
    if (!is_hash(commit) || !is_hash(blob))
      return {0, "the answer names no commit or checksum, so it is not a hub's"};

    prepare_folder(folder_ / "blobs", "HF_HOME");
    try {
      if (!is_there(folder_ / "blobs" / blob)) save_blob(request, blob);
    } catch (const HttpAnswer& failed) {
      return failed;
    }
    const fs::path snapshot = folder_ / "snapshots" / commit;
    fs::create_directories(snapshot);
    std::error_code has_no_links;
    fs::create_symlink("../../blobs/" + blob, snapshot / file, has_no_links);
    if (!is_there(snapshot / file)) fs::rename(folder_ / "blobs" / blob, snapshot / file);
    fs::create_directories(folder_ / "refs");
    if (commit != revision_) write_file(folder_ / "refs" / revision_, commit);
    return answer;
  }

 private:
  std::string token() const {
    const fs::path file = folder_or("HF_TOKEN_PATH", home_ / "token");
    const std::string given = variable_or("HF_TOKEN");
    return first_word(given.empty() && access(file.c_str(), R_OK) == 0 ? read_file(file) : given);
  }

  static std::string tag_of(HttpAnswer& answer) {
    std::string tag =
        answer.headers[answer.headers.contains("x-linked-etag") ? "x-linked-etag" : "etag"];
    if (tag.starts_with("W/")) tag.erase(0, 2);
    std::erase(tag, '"');
    return tag;
  }

  // A large file's tag is its SHA-256, and a small one's is git's name for it.
  void save_blob(HttpRequest request, const std::string& tag) const {
    write_file_in_pieces(folder_ / "blobs" / tag, [&](const WriteAt& write) {
      Digest digest("sha256");
      uint64_t size = 0;
      request.take = [&](std::string_view bytes) {
        digest.add(bytes);
        write(size, bytes);
        size += bytes.size();
      };
      HttpAnswer answer = http_get(request);
      if (answer.error.empty() && tag.size() == 64 && digest.hex() != tag)
        answer.error = "what came has the wrong checksum";
      if (!answer.error.empty()) throw std::move(answer);
    });
  }

  fs::path home_ = folder_or("HF_HOME", folder_or("XDG_CACHE_HOME", "~/.cache") / "huggingface");
  fs::path folder_;
  std::string name_;
  std::string revision_ = "main";
};

}  // namespace

fs::path hub_file(const std::string& model, const std::vector<std::string>& names) {
  const HubModel hub(model);
  for (const std::string& name : names) {
    if (is_there(hub.cached(name))) return hub.cached(name);
  }
  const auto missing = [&](const std::string& cause) {
    return bad_input(
        "{0} of {1} is not in {2}, and {3}.\nWhere the hub can be reached, such as on a login "
        "node, run "
        "`ddp_mnist download --init {1}` with the same HF_HOME.",
        names[0], model, printable(hub.folder().string()), printable(cause));
  };
  if (std::regex_match(lower_case(variable_or("HF_HUB_OFFLINE")), std::regex("1|on|yes|true"))) {
    throw missing("HF_HUB_OFFLINE forbids a download");
  }
  for (const std::string& name : names) {
    const HttpAnswer answer = hub.download(name);
    if (answer.error.empty()) return hub.cached(name);
    if (answer.status == 404 && name != names.back()) continue;
    if (answer.status < 401 || answer.status > 404)
      throw missing("the download failed: " + answer.error);
    throw bad_input(
        "the hub has no {} of {} for you (status {}). Check the name; a private or gated model "
        "needs HF_TOKEN.",
        names[0], model, answer.status);
  }
  return {};
}

}  // namespace ddp

// Files of models on Hugging Face's hub, kept where its Python client keeps them and steered by the
// same variables.
#pragma once

#include <optional>
#include <vector>

#include "app/data/http.h"
#include "engine/core/error.h"
#include "engine/core/files.h"

namespace ddp {

inline bool is_on_hub(std::string_view model) {
  return model.starts_with("hf-hub:") || model.starts_with("hf_hub:");
}

// All its files are of one commit: the cache's, or else the hub's latest.
class HubModel {
 public:
  // `model` is hf-hub:OWNER/NAME, perhaps with @REVISION.
  explicit HubModel(std::string model);

  // The first of these files that the cache has, or failing that the first that the hub has.
  // Nothing if the model has none, or if the hub cannot be asked.
  std::optional<fs::path> find(const std::vector<std::string>& files);

  // Why find() gave nothing for a file that is needed. Nothing if the model just lacks it.
  std::optional<Error> failure_to_get(const std::string& file) const;

  // Names the files that are not cached and could not be asked for. Empty if there are none.
  std::string warning() const;

 private:
  fs::path cached(const std::string& file) const;
  fs::path no_exist_marker(const std::string& file) const;
  HttpRequest request_for(const std::string& revision, const std::string& file) const;
  HttpResponse download(const std::string& file);
  void add_to_cache(const std::string& file, const std::string& commit, const fs::path& blob);
  std::string advice() const;

  std::string model_;
  std::string name_;
  std::string revision_ = "main";
  fs::path folder_;
  std::string commit_;                // empty until the cache or the hub has told it
  HttpResponse failure_;              // after one, the hub is not asked again
  std::vector<std::string> unknown_;  // the files that it kept from being asked for
};

}  // namespace ddp

// The files of a pretrained model, alike whether they lie in a folder or on the hub.
#pragma once

#include "app/data/hub.h"
#include "app/settings/settings.h"

namespace ddp {

class ModelFolder {
 public:
  // `name` is a folder or hf-hub:OWNER/NAME.
  explicit ModelFolder(std::string name);

  // The first of these files that the model has. One on the hub is downloaded if need be.
  std::optional<fs::path> find(const Texts& files);

  fs::path config();

  // The file that the config names, or else one of the usual ones. Its shards lie beside it.
  fs::path weights(const std::string& named);

  // Says which files the hub could not be asked for. Empty if there are none.
  std::string warning() const { return hub_ ? hub_->warning() : ""; }

 private:
  Error missing(const std::string& file, const std::string& fix) const;
  std::optional<fs::path> only_file_of_weights() const;

  std::string name_;
  std::optional<HubModel> hub_;
};

}  // namespace ddp

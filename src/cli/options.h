#pragma once

#include <optional>
#include <set>

#include "dist/node_plan.h"
#include "dist/rendezvous.h"
#include "recipe.h"
#include "train/options.h"

namespace ddp {

enum class Command { train, eval, download, check, predict, launch, help };

struct CheckOptions {
  double min_bandwidth = 0;  // GB/s
  double seconds = 0;
};

struct PredictOptions {
  std::vector<std::string> images;
  bool as_is = false;
};

struct Options {
  Command command = Command::train;
  std::string help;  // what Command::help prints

  ModelDescription description;
  Recipe recipe;
  TrainOptions train;
  RendezvousOptions meeting;
  std::string launcher = "auto";
  CheckOptions check;
  PredictOptions predict;
  LaunchOptions launch;
  bool json = false;

  std::string config;
  std::string data_dir = "./data";
  std::string subset;
  std::string label_column;
  std::vector<std::string> mirrors;
  std::string init;
  std::string checkpoint;
  std::string output_dir;
  bool overwrite = false;
  bool tensorboard = false;
  std::string resume;            // "auto", or a file
  double time_limit = INFINITY;  // seconds
  std::string device = "auto";
  int threads = 0;  // 0: as many as help

  std::set<std::string> given;  // the flags of the command line and --config, such as "--data-dir"
};

// Refuses settings that contradict each other.
void check_recipe(const Recipe& recipe);

// `arguments` leaves out the program's name.
Options parse_options(std::vector<std::string> arguments);

// Of arguments that parse_options() refuses, what this rank needs to find the others and tell them.
Options parse_rendezvous_flags(std::vector<std::string> arguments);

}  // namespace ddp

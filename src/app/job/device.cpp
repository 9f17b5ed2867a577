#include "app/job/device.h"

#include <nlohmann/json.hpp>
#include <regex>

#include "app/job/memory_need.h"
#include "build_info.h"
#include "engine/core/log.h"
#include "engine/cpu/fast_backend.h"
#include "engine/cpu/plain_backend.h"
#include "engine/dist/cores.h"
#include "engine/dist/gpu_choice.h"
#include "engine/launch/host.h"
#include "engine/train/plan.h"
#include "engine/train/sampler.h"

namespace ddp {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GpuReport, uuids, ordinal, problem)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankGpus, host, scheduled, grant, report, nccl_host_id)

namespace {

// This rank's GPU, if the job is to use GPUs.
std::optional<int> agree_on_gpu(World& world, const Options& options) {
  if (options.device == "cpu") return std::nullopt;
  // Host names give the local rank under any launcher.
  const std::vector<std::string> hosts = world.gather(host_name());
  const auto local_rank = std::count(hosts.begin(), hosts.begin() + world.rank(), host_name());
  RankGpus own = gpus_granted(host_name(), current_environment());
  own.report = inspect_gpus(static_cast<int>(local_rank), world.size());

  using nlohmann::json;
  std::vector<RankGpus> ranks;
  for (const std::string& text :
       world.gather(json(own).dump(-1, ' ', false, json::error_handler_t::replace))) {
    ranks.push_back(json::parse(text).get<RankGpus>());
  }
  GpuChoice choice;
  world.together([&] { choice = choose_gpus(ranks, options.device == "cuda"); });
  if (world.is_root() && !choice.remark.empty()) note("{}", choice.remark);
  return choice.use_gpus ? std::optional(own.report.ordinal) : std::nullopt;
}

// x86's has a name, and Arm's a number.
std::string processor_name() {
  std::smatch found;
  const std::string first = read_proc("cpuinfo").substr(0, 600);
  return std::regex_search(first, found, std::regex(R"((model name|CPU part)\s*: (.*))"))
             ? found.str(2)
             : "a CPU";
}

Precision precision_named(const std::string& name) {
  if (name == "fp32") return Precision::fp32;
  return name == "tf32" ? Precision::tf32 : Precision::bf16;
}

}  // namespace

Device::Device(World& world, const Options& options, const Task& task, int global_batch_size)
    : world_(world),
      reference_(options.reference),
      is_reproducible_(options.recipe.reproducible),
      scatters_(options.scatters()),
      bucket_floats_(options.bucket_floats()) {
  const std::optional<int> gpu = agree_on_gpu(world, options);
  std::optional<Outline> outline;
  world.together([&] { outline.emplace(task.as_forward()); });
  int micro_batch =
      std::min(options.recipe.batch_size,
               rank_batch_size(global_batch_size, 0, is_reproducible_ ? 1 : world.size()));
  threads_ = std::min(usable_cores(world), useful_threads(outline->multiply_adds * micro_batch));
  if (options.threads != 0) threads_ = options.threads;
  if (reference_ || gpu) threads_ = 1;
  if (!reference_ && !is_reproducible_ && !gpu && outline->is_dense()) {
    // The ranks' collectives follow from it, so all must come to the same size.
    micro_batch = cached_micro_batch(micro_batch, outline->multiply_adds,
                                     static_cast<int>(world.max(threads_)));
  }

  const bool only_evaluates =
      options.command == Command::eval || options.command == Command::predict;
  const Forward forward = only_evaluates ? evaluation_only(task.as_forward()) : task.as_forward();
  if (!gpu) require_memory_for(world, options, forward, micro_batch);

  world.together([&] {
    const std::string& precision = options.recipe.precision;
    if (options.recipe.fp16 && world.is_root()) {
      note("--fp16: {}", gpu ? "mixed precision is in bf16, which needs no loss scaling"
                             : "on the CPU, training is in fp32");
    }
    if (gpu) {
      backend_ = make_gpu_backend(
          *gpu, precision_named(options.recipe.fp16 ? "bf16" : precision),
          /*fuse=*/!reference_, /*is_reproducible=*/is_reproducible_ || options.verify_every != 0);
    } else if (precision != "fp32" && options.given.contains("--precision")) {
      throw bad_input("--precision {} needs a GPU. Leave it out to train on the CPU.", precision);
    } else {
      if (precision != "fp32" && world.is_root()) note("on the CPU, {} becomes fp32", precision);
      backend_ = reference_ ? std::make_unique<PlainBackend>()
                            : make_fast_backend(threads_, is_reproducible_);
    }
    model_ = std::make_unique<Model>(*backend_, forward, micro_batch, ema_decay_of(options));
  });
}

std::string Device::summary() const {
  return fmt::format("{} ({}), {}", backend_->device(), backend_->details(),
                     count_of(threads_, "thread"));
}

// A library's folder makes no difference, nor does which of a node's GPUs it is.
Machine Device::machine() const {
  const std::string details = backend_->details();
  const std::string kind =
      backend_->device() == "cpu"
          ? fmt::format("{} ({}), {}", processor_name(), details, cpu_libraries())
          : fmt::format("{}{}, {}", details.substr(details.find(", ") + 2),
                        reference_ ? " (--reference)" : "",
                        std::regex_replace(gpu_libraries(1, world_.wording()),
                                           std::regex(" from [^,]*"), ""));
  return {fmt::format("{} ({})", backend_->device(), details),
          fmt::format("{}, with build {:08x} of ddp_mnist {}", kind,
                      crc32_of(open_file("/proc/self/exe")), kVersion),
          threads_};
}

void Device::announce() const {
  for (const std::string& line :
       world_.gather(fmt::format("rank {} of {}: host {}, device {}", world_.rank(), world_.size(),
                                 host_name(), summary()))) {
    if (world_.is_root()) note("{}", line);
  }
}

Communicator& Device::connect() {
  const auto gpu = std::dynamic_pointer_cast<GpuBackend>(backend_);
  if (gpu && world_.size() > 1) {
    Communicator& nccl = gpu->connect(world_);
    world_.at_finish("NCCL", [gpu] { gpu->disconnect(); });
    return nccl;
  }
  if (scatters_) return *(on_host_ = make_mpi_communicator(world_));
  on_host_ = reference_ ? make_mpi_communicator(world_) : make_fast_communicator(world_);
  // With one bucket, backward has ended when its all-reduce starts.
  const size_t gradients = model_->layout().size();
  if (!reference_ && world_.size() > 1 &&
      gradients > bucket_floats_.value_or(on_host_->usual_bucket(gradients))) {
    on_host_ = in_background(world_, std::move(on_host_));
  }
  return *on_host_;
}

}  // namespace ddp

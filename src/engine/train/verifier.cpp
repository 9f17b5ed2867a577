#include "engine/train/verifier.h"

#include "engine/core/log.h"
#include "engine/launch/host.h"
#include "engine/train/broadcast.h"

namespace ddp {

std::vector<int> outvoted_ranks(const std::vector<std::string>& kinds,
                                const std::vector<std::string>& values) {
  std::map<std::string, int> of_kind;
  std::map<std::pair<std::string, std::string>, int> agreeing;
  for (size_t rank = 0; rank < kinds.size(); ++rank) {
    ++of_kind[kinds[rank]];
    ++agreeing[{kinds[rank], values[rank]}];
  }
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(kinds); ++rank) {
    if (2 * agreeing[{kinds[rank], values[rank]}] <= of_kind[kinds[rank]]) ranks.push_back(rank);
  }
  return ranks;
}

Verifier::Verifier(Replica replica, const Optimizer& optimizer, const Machine& machine,
                   RunFolder* folder)
    : replica_(replica),
      optimizer_(optimizer),
      folder_(folder),
      hosts_(world_.gather(host_name())),
      devices_(world_.gather(machine.device)),
      kinds_(world_.gather(machine.kind)),
      kernels_(world_.gather(
          fmt::format("{} {}", machine.kind, replica.is_reproducible ? 0 : machine.threads))) {
  has_peer_ = std::ranges::count(kernels_, kernels_[world_.rank()]) > 1;
  const auto alone = static_cast<int>(world_.max(has_peer_ ? -1 : world_.rank()));
  if (alone < 0 || !world_.is_root()) return;
  note(
      "warning: {}: no other rank has rank {}'s build, device and threads, so it only "
      "repeats its own work{}",
      world_.wording().say(advice::kVerification), alone,
      std::ranges::count(kinds_, kinds_[alone]) > 1 ? ""
                                                    : ", and its weights are compared with none");
}

void Verifier::copy_samples(const Samples& samples, const StepState& state, int global_batch_size) {
  if (has_fresh_samples_) return;
  has_fresh_samples_ = true;
  Backend& backend = replica_.backend;
  const int source =
      copies_ % std::min(world_.size(), (global_batch_size - 1) / replica_.chunk_size() + 1);
  ++copies_;
  const int most = replica_.model.micro_batch_size();
  if (!inputs_) {
    inputs_ = backend.make<uint8_t>(size_t{1} * most * samples.features);
    labels_ = backend.make<int32_t>(most);
    order_ = backend.make<int32_t>(most);
    state_ = backend.make<StepState>();
    backend.upload(order_.get(), file_order(most).data(), most * sizeof(int32_t));
  }
  int count = 0;
  backend.upload(state_.get(), &state, sizeof state);
  replica_.for_each_micro_batch({.samples = samples, .state = state_.get()}, global_batch_size,
                                [&](const MicroBatch& batch) {
                                  if (world_.rank() != source || count != 0) return;
                                  count = batch.size;
                                  backend.run(CopySamples{batch, inputs_.get(), labels_.get()});
                                });
  count = static_cast<int>(world_.max(count));
  const auto share = [&](void* memory, size_t each) {
    broadcast_from(source, world_, backend, {static_cast<char*>(memory), count * each});
  };
  share(inputs_.get(), samples.features);
  share(labels_.get(), sizeof(int32_t));
  samples_ = {.inputs = inputs_.get(),
              .labels = labels_.get(),
              .order = order_.get(),
              .slots = order_.get(),
              .count = count,
              .features = samples.features,
              .affine = samples.affine,
              .period = most,
              .class_weights = samples.class_weights};
}

Arrays Verifier::compared_arrays() const {
  Arrays arrays = replica_.model.replicated_arrays();
  std::ranges::copy(optimizer_.moment_arrays(), std::back_inserter(arrays));
  return arrays;
}

// It leaves nothing behind: the next step writes its gradients anew.
std::string Verifier::digest_of_work(int64_t step) {
  if (samples_.count == 0) return "";
  Model& model = replica_.model;
  const StepState state{.step = step};
  replica_.backend.upload(state_.get(), &state, sizeof state);
  const MicroBatch batch{.samples = samples_,
                         .state = state_.get(),
                         .size = samples_.count,
                         .scale = 1.0F / static_cast<float>(samples_.count),
                         .global_size = samples_.count,
                         .moves_statistics = false};
  auto& recording = recordings_[batch.size];
  if (!recording)
    recording = replica_.backend.record([&model, batch] { model.backpropagate(batch); });
  recording(1);
  std::string digest = digester_.digest_of(
      {{model.gradients_and_loss().data(), model.layout().size() + kParameterBlock}});
  replica_.backend.run(CopyBlocks{{}, blocks_of(model.loss(), kParameterBlock)});
  return digest;
}

void Verifier::find_suspects(int64_t step) {
  compared_state_ = digester_.digest_of(compared_arrays());
  std::vector<int> suspects = outvoted_ranks(kinds_, world_.gather(compared_state_));
  const auto fail_if_any = [&](const char* fault) {
    if (suspects.empty()) return;
    before_failing();
    throw SharedError(fault_of(step, suspects, fault));
  };
  fail_if_any("the weights or the optimizer's state differ between ranks");

  const std::string work = digest_of_work(step);
  const std::vector<std::string> results =
      world_.gather(has_peer_ || digest_of_work(step) == work ? work : "unsteady");
  suspects = outvoted_ranks(kernels_, results);
  for (int rank = 0; rank < world_.size(); ++rank) {
    if (results[rank] == "unsteady") suspects.push_back(rank);
  }
  fail_if_any("the same weights and samples gave different gradients");
}

void Verifier::verify(int64_t step) {
  if (step == verified_step_) return;
  find_suspects(step);
  verified_step_ = step;
  if (world_.is_root()) own_state_ = digester_.digest_of(replica_.model.buffer_arrays());
  has_fresh_samples_ = false;
}

// It takes copies of what a later verification changes, since another thread may call it.
std::function<void()> Verifier::check_for_saving(const Snapshot* snapshot) const {
  const auto digest_of = [this, snapshot](const Arrays& arrays) {
    return snapshot != nullptr ? snapshot->digest_of(arrays) : digester_.digest_of(arrays);
  };
  const Error fault = fault_of(
      verified_step_, {0}, "the weights or the optimizer's state changed before they were saved");
  return [=, this, compared = compared_state_, own = own_state_] {
    if (digest_of(compared_arrays()) != compared ||
        digest_of(replica_.model.buffer_arrays()) != own)
      throw Error(fault);
  };
}

std::string Verifier::last_verified() const {
  return verified_step_ < 0 ? "No step has been verified since this start."
                            : fmt::format("The last verified step is {}.", verified_step_);
}

Error Verifier::fault_of(int64_t step, const std::vector<int>& suspects, const char* fault) const {
  std::vector<std::string> named;
  std::set<std::string> hosts;
  for (const int rank : suspects) {
    named.push_back(
        fmt::format("rank {} on host {}, device {}", rank, hosts_[rank], devices_[rank]));
    hosts.insert(hosts_[rank]);
  }
  const bool has_checkpoint = folder_ != nullptr && !folder_->last_good_checkpoint().empty();
  return failure(
      "verification failed at step {}: {}. {} {}.\n{} Nothing later is saved. Resubmit with "
      "--exclude={}{}",
      step, fault, suspects.size() == 1 ? "At fault is" : "The suspects are",
      fmt::join(named, "; and "), last_verified(), fmt::join(hosts, ","),
      has_checkpoint
          ? world_.wording().say(advice::kGoOnFrom, folder_->last_good_checkpoint().string(),
                                 shell_word(folder_->path()))
          : "");
}

}  // namespace ddp

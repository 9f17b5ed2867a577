#pragma once

#include "engine/train/config.h"
#include "engine/train/reducer.h"
#include "engine/train/replica.h"

namespace ddp {

// One optimizer step, as one list: forward, loss and backward, the reducer's collectives, and the
// update. The backend sees the whole list once, and may fuse across all of it.
class Step {
 public:
  // A run of the list's operations, which ends before the index `end`.
  struct Phase {
    enum Kind { forward, backward, start_all_reduce, wait, update };
    Kind kind;
    size_t end;
    size_t final_offset = 0;  // from which on forward or backward has finished the gradients
  };

  // Is told of each phase as the host queues it.
  struct Observer {
    virtual ~Observer() = default;
    virtual void begin(const Phase& /*phase*/, const MicroBatch& /*batch*/) {}
    virtual void end(const Phase& /*phase*/) {}
  };

  struct Plan {
    Schedule schedule{};
    StepState* state;   // in backend memory
    int largest_batch;  // no global batch may be larger
    bool fuses = true;
  };

  Step(Replica replica, std::unique_ptr<Reducer> reducer, const Plan& plan);

  // Gives a micro-batch its packed rows. The default is as many as it would have with padding.
  using RowsOf = std::function<int(const MicroBatch&)>;

  // Queues it, for the global batch at the state's position.
  void run(const Samples& data, int global_batch_size, Observer& observer,
           const RowsOf& rows_of = {}) const;

  // Calls visit(phase, its operations, micro-batch) as run() takes them.
  template <class Visit>
  void for_each_phase(const Samples& data, int global_batch_size, const RowsOf& rows_of,
                      const Visit& visit) const {
    const MicroBatch whole{.samples = data,
                           .state = state_,
                           .scale = reducer_->sample_weight(global_batch_size),
                           .global_size = global_batch_size};
    replica_.for_each_micro_batch(whole, global_batch_size, [&](MicroBatch batch) {
      if (rows_of) batch.rows = rows_of(batch);
      size_t begin = 0;
      for (const Phase& phase : phases_) {
        if (begin == micro_batch_end_ && !batch.is_last) return;
        if (phase.kind != Phase::start_all_reduce || batch.is_last)
          visit(phase, std::span(list_.ops).subspan(begin, phase.end - begin), batch);
        begin = phase.end;
      }
    });
  }

  const Ops& ops() const { return list_.ops; }
  const Reducer& reducer() const { return *reducer_; }

 private:
  void find_phases();

  Replica replica_;
  std::unique_ptr<Reducer> reducer_;
  StepState* state_;
  OpList list_;
  std::vector<Phase> phases_;
  size_t micro_batch_end_ = SIZE_MAX;  // the index of the first operation that runs once a step
};

// With the reducer that suits the config. All ranks make it together.
Step make_step(Replica replica, Communicator& communicator, const Optimizer& optimizer,
               const StepConfig& config, Step::Plan plan);

}  // namespace ddp

// The heartbeat monitor hears every rank's watchdog, and decides when the job cannot go on:
//
//   rank:    beat <seconds> <wait>   in which wait it is, and how long; just "beat" while it works
//   monitor: beat
//   rank:    failed <status>         it has an error of its own
//   monitor: failed <status> <rank> <name>, or stop <why>     to all, which then end at once
//   rank:    signal                  it was asked to stop before training
//   monitor: signal                  to all, which then end at once
//   rank:    bye                     it is done
//   monitor: bye                     all are
//
// Lines that start with "cmd=" or "ahead" are MPICH's PMI requests and their answers.
#pragma once

#include <atomic>
#include <thread>

#include "engine/launch/pmi_server.h"
#include "engine/launch/rendezvous.h"

namespace ddp {

// What the monitor knows of one rank.
struct RankState {
  int rank = 0;
  std::string host;
  double silent = 0;   // seconds since it was heard
  std::string wait{};  // empty while it works
  double waited = 0;   // seconds in that one wait
};

// The seconds between a rank's heartbeats. They grow with the job, so that the monitor hears at
// most a thousand a second.
double beat_period(size_t ranks);

// Why the job must end, or nothing. A rank that works is waited for, however long. A monitor of one
// rank cannot see the others, and goes by the time-out alone.
std::string reason_to_stop(const std::vector<RankState>& ranks, double timeout,
                           const Wording& wording = {});

// Who is waiting for whom, once a wait is long.
std::string describe_delay(const std::vector<RankState>& ranks);

std::string lost_message(const std::string& name);
std::string silent_message(const std::string& name, double timeout, const Wording& wording);

// Runs on a thread of the rank that hosted the rendezvous, until the job ends either way.
class HeartbeatMonitor {
 public:
  HeartbeatMonitor(std::vector<Link> ranks, double timeout, Wording wording);

  size_t pmi_requests() const { return pmi_requests_; }

 private:
  void run();
  void check_ranks(double passed);
  void hear(size_t i, const std::string& line);
  void end_with(const std::string& line);

  std::vector<Link> links_;
  std::vector<RankState> states_;
  double timeout_;
  Wording wording_;
  PmiServer pmi_;
  Poller poller_;
  std::atomic<size_t> pmi_requests_ = 0;
  size_t byes_ = 0;
  bool told_of_delay_ = false;
  bool ended_ = false;
  std::jthread thread_;
};

}  // namespace ddp

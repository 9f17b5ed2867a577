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
struct Pulse {
  int rank = 0;
  std::string host;
  double silent = 0;  // seconds since it was heard
  std::string wait;   // empty while it works
  double waited = 0;  // seconds in that one wait
};

// The seconds between a rank's heartbeats. They grow with the job, so that the monitor hears at
// most a thousand a second.
double beat_period(size_t ranks);

// Why the job must end, or nothing. A rank that works is waited for, however long. With one pulse,
// the other ranks are out of sight, and all that is left is the time-out.
std::string verdict(const std::vector<Pulse>& ranks, double timeout);

// Who is waiting for whom, once a wait is long.
std::string hold_up(const std::vector<Pulse>& ranks);

std::string lost_message(const std::string& name);
std::string silent_message(const std::string& name, double timeout);

// Runs on a thread of the rank that hosted the rendezvous, until the job ends either way.
class HeartbeatMonitor {
 public:
  HeartbeatMonitor(std::vector<Link> ranks, double timeout);

  size_t pmi_requests() const { return pmi_requests_; }

 private:
  void run();
  void judge(double passed);
  void hear(size_t i, const std::string& line);
  void end_with(const std::string& line);

  std::vector<Link> links_;
  std::vector<Pulse> pulses_;
  double timeout_;
  PmiServer pmi_;
  Poller poller_;
  std::atomic<size_t> pmi_requests_ = 0;
  size_t byes_ = 0;
  bool told_of_hold_up_ = false;
  bool ended_ = false;
  std::jthread thread_;
};

}  // namespace ddp

#include "app/check/findings.h"

#include <nlohmann/json.hpp>

#include "engine/core/log.h"

namespace ddp {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankFacts, rank, host, local_rank, cpus, device, libraries,
                                   nccl_settings, data, step_seconds, step_difference)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LinkSpeed, from, to, latency_seconds, bandwidth, verified)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(AllReduceSpeed, bytes, seconds, bus_bandwidth, verified)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Findings, ranks, links, host_links, all_reduce, communicator,
                                   transport, output, rounds, warnings, exclude, failures)

namespace {

using TextRows = std::vector<std::vector<std::string>>;

std::string aligned(const TextRows& rows) {
  std::vector<size_t> widths(rows[0].size());
  for (const auto& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size() + 2);
  }
  std::string text;
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i)
      text += row[i] + std::string(i + 1 < row.size() ? widths[i] - row[i].size() : 0, ' ');
    text += '\n';
  }
  return text + '\n';
}

std::string microseconds(double seconds) { return fmt::format("{:.1f} us", 1e6 * seconds); }
std::string gigabytes(double rate) { return fmt::format("{:.3f} GB/s", rate); }
std::string mark(bool verified) { return verified ? "right" : "WRONG"; }

std::string ranks_table(const Findings& findings) {
  TextRows rows{{"rank", "host", "local", "CPUs", "device", "step", "off plain CPU by", "data",
                 "libraries", "NCCL settings"}};
  for (const RankFacts& rank : findings.ranks) {
    rows.push_back({std::to_string(rank.rank), rank.host, std::to_string(rank.local_rank),
                    rank.cpus, rank.device, microseconds(rank.step_seconds),
                    fmt::format("{:.0e}", rank.step_difference), rank.data, rank.libraries,
                    rank.nccl_settings.empty() ? "none" : rank.nccl_settings});
  }
  return aligned(rows);
}

std::string name_link(const Findings& findings, const LinkSpeed& link) {
  return fmt::format("{} on {} -> {} on {}", link.from, findings.ranks[link.from].host, link.to,
                     findings.ranks[link.to].host);
}

std::string network_tables(const Findings& findings) {
  TextRows links{{"ring, by MPI", "latency", "bandwidth", "values"}};
  for (const LinkSpeed& link : findings.links) {
    links.push_back({name_link(findings, link), microseconds(link.latency_seconds),
                     gigabytes(link.bandwidth), mark(link.verified)});
  }
  TextRows sizes{{"all-reduce, by " + findings.communicator, "latency", "bus bandwidth", "values"}};
  for (const AllReduceSpeed& speed : findings.all_reduce) {
    sizes.push_back({fmt::format("{} bytes", speed.bytes), microseconds(speed.seconds),
                     gigabytes(speed.bus_bandwidth), mark(speed.verified)});
  }
  return aligned(links) + aligned(sizes) +
         fmt::format("transport: {}\nbus bandwidth: {}\nslowest link: {}\n", findings.transport,
                     gigabytes(findings.bus_bandwidth()),
                     name_link(findings, findings.slowest_link()));
}

}  // namespace

std::string findings_text(const Findings& findings) {
  std::string text = ranks_table(findings);
  if (!findings.links.empty()) text += network_tables(findings);
  text += fmt::format("slowest rank: {} on {}\noutput: {}\n", findings.slowest_rank().rank,
                      findings.slowest_rank().host, findings.output);
  for (const std::string& warning : findings.warnings) text += "warning: " + warning + '\n';
  return text + fmt::format("check {}: {}, {}", findings.failures.empty() ? "passed" : "FAILED",
                            count_of(std::ssize(findings.ranks), "rank"),
                            count_of(findings.rounds, "round"));
}

std::string findings_json(const Findings& findings) {
  using nlohmann::json;
  json report = findings;
  report["ok"] = findings.failures.empty();
  report["world_size"] = findings.ranks.size();
  report["bus_bandwidth"] = findings.bus_bandwidth();
  report["slowest_rank"] = findings.slowest_rank().rank;
  report["slowest_link"] = findings.links.empty() ? json() : json(findings.slowest_link());
  return report.dump(-1, ' ', false, json::error_handler_t::replace);
}

}  // namespace ddp

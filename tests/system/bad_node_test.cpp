// A rank on each of three hosts, of which one is slowed.
#include "support/same_bits.h"
#include "system/cluster.h"

namespace ddp {
namespace {

using testing::HasSubstr;

class BadNode : public ClusterTest {
 protected:
  Outcome on_three_hosts(const std::string& flags, const std::string& variables = "",
                         const std::string& meanwhile = "") {
    return start(fmt::format(R"(
        # The login host has only the bridge, which UCX does not use.
        [ -e /run/netns/third ] || {{
          ip netns add third
          ip link add third up master switch type veth peer name eth0 netns third
          printf '%s\n' 'address add 10.64.0.3/24 dev eth0' 'link set '{{eth0,lo}}' up' | ip -netns third -batch -
        }}
        export WORLD_SIZE=3 MASTER_ADDR=10.64.0.3 MASTER_PORT={} {}
        RANK=0 ip netns exec third unshare --uts --ipc sh -c 'hostname third; mount -t tmpfs tmpfs /dev/shm
          exec ./ddp_mnist --launcher env "$@"' sh "$@" >log 2>err &
        first=$!
        srun -N2 sh -c 'RANK=$((SLURM_PROCID + 1)) exec ./ddp_mnist --launcher env "$@"' sh "$@" &
        {}
        wait $first || status=$?
        wait
        cat log; cat err >&2
        exit ${{status-0}})",
                             port_++, variables, meanwhile),
                 words("--device cpu --threads 1 " + flags))
        ->wait();
  }

  const std::string throttled_ = "THROTTLED=1 LD_PRELOAD=" + shell_word(DDP_FAULTY_MATH);
  int port_ = 29500;
};

TEST_F(BadNode, CheckPassesAHealthyClusterAndNamesASlowRankOrLink) {
  const Outcome healthy = on_three_hosts("check --json");
  EXPECT_EQ(healthy.status, 0) << healthy;
  EXPECT_EQ(nlohmann::json::parse(healthy.out)["host_links"].size(), 6);

  const Outcome throttled = on_three_hosts("check", throttled_);
  EXPECT_EQ(throttled.status, 1) << throttled;
  EXPECT_THAT(throttled.err, testing::ContainsRegex(
                                 "rank 1 on node1 takes .* times as long .* --exclude=node1\n"));

  ASSERT_EQ(
      start("tc qdisc add dev node2 root tbf rate 20mbit burst 32k latency 100ms")->wait().status,
      0);
  const Outcome shaped = on_three_hosts("check --json");
  EXPECT_EQ(shaped.status, 1) << shaped;
  EXPECT_THAT(shaped.err, HasSubstr("the links of node2 are"));
  EXPECT_EQ(nlohmann::json::parse(shaped.out)["exclude"], nlohmann::json({"node2"}));
}

TEST_F(BadNode, TrainingNamesALastingStragglerOnce) {
  const Outcome outcome =
      on_three_hosts("--model mlp --dataset synthetic --epochs 100000", throttled_, R"(
      until grep -qs straggler err || [ $SECONDS -gt 100 ]; do sleep 0.2; done
      sleep 7 # in which it would be named again
      kill $first)");
  EXPECT_EQ(occurrences(outcome.err, "straggler"), 1) << outcome;
  EXPECT_THAT(outcome.err,
              testing::ContainsRegex("straggler: rank 1 on node1 .* --exclude=node1\n"));
}

using ReproducibleOnSlurm = ClusterTest;

TEST_F(ReproducibleOnSlurm, TwoNodesGiveTheBitsOfOneRank) {
  const Words flags = kReproducible + recipes_of_all_models(folder_.path())["cnn"] +
                      words("--device cpu --clip-grad 1");
  const auto job = start(R"(srun -N2 -n3 ./ddp_mnist "$@" --output-dir verified --verify-every 2
                            srun -N2 -n2 ./ddp_mnist "$@" --output-dir sharded --shard-optimizer)",
                         flags);
  train("alone", flags);
  const Outcome outcome = job->wait();
  ASSERT_EQ(outcome.status, 0) << outcome;
  for (const char* name : {"verified", "sharded"})
    expect_same_bits(root_of(0) / name, folder_ / "alone");
}

}  // namespace
}  // namespace ddp

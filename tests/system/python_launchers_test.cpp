// PyTorch's launchers and submitit, from the Python that PYTHON names. A torchrun agent takes
// seconds of CPU to start, so these tests start few.
#include "system/cluster.h"
#include "system/python.h"

namespace ddp {
namespace {

using testing::HasSubstr;

class Torchrun : public ClusterTest {
 protected:
  void SetUp() override {
    const char* python = std::getenv("PYTHON");
    if (python == nullptr || *python == 0) GTEST_SKIP() << "PYTHON is not set";
    tools_ = fs::path(python).parent_path().string() + ":";
    ClusterTest::SetUp();
  }
};

TEST_F(Torchrun, JobScripts) {
  expect_one_model({
      {R"(sbatch_and_wait --gpus-per-node=2 jobs/torchrun-c10d.sbatch "$@")", "torchrun",
       "node1 node1 node2 node2"},
      {R"(sbatch_and_wait --gpus-per-node=2 jobs/torchrun-static.sbatch "$@")", "torchrun",
       "node1 node1 node2 node2"},
  });
}

TEST_F(Torchrun, StandaloneAndTheOlderLauncher) {
  expect_one_model({
      {R"(torchrun --standalone --nproc-per-node 3 --no-python ./ddp_mnist "$@")", "torchrun",
       "login login login"},
      {R"(srun -w node2 "$PYTHON" -m torch.distributed.launch --use-env --nproc-per-node 2 \
            --no-python ./ddp_mnist "$@")",
       "torchrun", "node2 node2"},
  });
}

TEST_F(Torchrun, AStepForEachNodeWhoseOwnNameIsLoopback) {
  start_cluster({"--loopback-names"});
  write_file(folder_ / "steps", R"(
      agent='torchrun --nnodes 2 --nproc-per-node 2 --master-addr node2 --no-python'
      srun -N1 -n1 -w node2 $agent --node-rank 0 ./ddp_mnist "$@" &
      srun -N1 -n1 -w node1 $agent --node-rank 1 ./ddp_mnist "$@" && wait $!)");
  expect_one_model({{R"(salloc -N2 -n2 sh ../steps "$@")", "torchrun", "node2 node2 node1 node1"}});
}

// Agents are ranked by the address that they give, and MASTER_ADDR is the first one's. Here each
// gives the other's. Without the shared store, no agent minds that.
TEST_F(Torchrun, RankZeroIsNotOnMasterAddr) {
  write_file(folder_ / "worker", R"([ $MASTER_ADDR = node1 ] && exec ./ddp_mnist "$@")");
  expect_one_model({{R"(TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 srun -N2 -n2 bash -c '
                          torchrun --nnodes 2 --nproc-per-node 2 --rdzv-backend c10d \
                            --rdzv-endpoint node1 --local-addr node$((2 - SLURM_NODEID)) \
                            --no-python sh ../worker "$@"' bash "$@")",
                     "torchrun", "node2 node2 node1 node1"}});
}

TEST_F(Torchrun, TwoAgentsOnANodeFormOneWorldAndWarn) {
  const auto logs = expect_one_model({{R"(srun -w node1 -n2 torchrun --nnodes 2 --nproc-per-node 2 \
      --rdzv-backend c10d --rdzv-endpoint node1 --no-python ./ddp_mnist "$@")",
                                       "torchrun", "node1 node1 node1 node1"}});
  EXPECT_THAT(logs[0], HasSubstr("give srun -n1"));
}

TEST_F(Torchrun, RestartsAfterAWorkerIsKilled) {
  write_file(folder_ / "worker", R"(
      [ ! -e killed ] || exec ./ddp_mnist "$@"
      echo $$ >pid.$RANK
      exec ./ddp_mnist --device cpu --epochs 1000000 >first.$RANK 2>&1)");
  expect_one_model({{R"(srun -N2 -n2 torchrun --nnodes 2 --nproc-per-node 2 --max-restarts 1 \
                          --rdzv-backend c10d --rdzv-endpoint node1 --no-python sh ../worker "$@" &
                        until grep -qs 'Epoch 1,' first.0; do kill -0 $!; sleep 0.05; done
                        touch killed
                        kill -KILL $(<pid.3)
                        wait $!)",
                     "torchrun", "node1 node1 node2 node2"}});
}

class Submitit : public Torchrun {
 protected:
  void SetUp() override {
    Torchrun::SetUp();
    if (IsSkipped()) return;
    if (!python_has({"submitit"})) GTEST_SKIP() << "PYTHON lacks submitit";
  }
};

TEST_F(Submitit, SlurmAndLocalExecutors) {
  const auto with = [](const std::string& options) {
    return R"("$PYTHON" jobs/with_submitit.py "$@" >/dev/null )" + options +
           "; cat runs/submitit/*/*_log.out";
  };
  expect_one_model({
      {with("--nodes 2 --gpus-per-node 2"), "srun", "node1 node1 node2 node2"},
      {with("--executor local --gpus-per-node 0 --tasks-per-node 3"), "submitit",
       "login login login"},
  });
}

}  // namespace
}  // namespace ddp

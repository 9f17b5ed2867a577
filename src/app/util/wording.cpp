#include "app/util/wording.h"

namespace ddp {

Wording flag_wording() {
  using namespace advice;
  return {
      // Memory and GPUs
      {kSmallerBatch, "Lower --batch_size."},
      {kSmallerFeed, "Lower --global-batch-size or --image-size."},
      {kSmallerDataSet, "That is for the data set: add --stream, or use a smaller one."},
      {kDebugCudnn, "{}; a lower --batch_size may help."},
      {kAfterKernelFault,
       "Check the GPU with nvidia-smi, and try --reference, which avoids the tuned kernels."},
      {kUseFp32, "Use --precision fp32."},
      {kGpuWasDemanded, "--device cuda: {}"},
      {kTrainOnCpu, "To train without them, add --device cpu."},
      {kNoCudnn,
       "this build has no cuDNN, which this model needs on a GPU. Install it or set "
       "CUDNN_HOME, and run make again; or add --device cpu."},

      // Layers
      {kLargerImages, "Give a larger --image-size, or another --model."},
      {kImageSizes, "Give --image-size {}."},
      {kHeadsOrWidth, "Give --num-attention-heads {}, or --hidden-size {}."},

      // Launchers and the network
      {kOrRunAlone, "{}, or run alone with --launcher none."},
      {kOverlapStep, "put `srun --overlap` before it, or add --launcher none to run alone."},
      {kFixVariable, "Set it as the launcher would, or choose another --launcher."},
      {kWrongLauncher, "--launcher {}, but {}"},
      {kStaleVariables,
       "ignored {}, as stale or from an outer launcher. --launcher overrides the choice."},
      {kDistinctRanks,
       "Give each process its own RANK and each job its own MASTER_PORT, start one torchrun a node "
       "(srun --ntasks=$SLURM_NNODES, or -n1 for each node), or choose another --launcher."},
      {kMatchingMpiexec,
       "Use the mpiexec of the MPI that this was built with; or set RANK, WORLD_SIZE and "
       "MASTER_ADDR, and add --launcher env. docs/troubleshooting.md has the other causes."},
      {kMpiFailed, "MPI failed; `ddp_mnist check` tests the network. It says: {}"},
      {kFreePort, "Choose a free one with --port."},
      {kNoServer,
       "The first rank there, usually rank 0, did not start or cannot be reached; --port and "
       "--timeout change the port and the wait."},
      {kMissingRanks,
       "Check that all ranks started the same ddp_mnist and can reach that port{}; --port and "
       "--timeout change it and the wait."},
      {kTryInterfaces, "try `ddp_mnist check`, and UCX_NET_DEVICES or NCCL_SOCKET_IFNAME"},
      {kRaiseTimeout, "raise --timeout"},
      {kLongerTimeout, "a longer --timeout"},

      // Training
      {kBatchThatFits,
       "Give --batch_size {}, with --global-batch-size for larger steps, or ask for more memory."},
      {kLowerRate, "Try a lower --lr than {}"},
      {kDropLastBatch, ", or --drop-last to spare batch norm the last batch of {}"},
      {kFindStraggler,
       "Look for other work or too few CPUs there, run `ddp_mnist check`, or resubmit with "
       "--exclude={}"},
      {kResume, "To go on, repeat the command with --resume auto --output-dir {}"},
      {kGoOnFrom, ", and go on from {} by --resume auto --output-dir {}"},
      {kNameValidCopy, "Name a valid copy with --resume, or move them away to start again."},
      {kEndOtherRun, "End it, or choose another --output-dir."},
      {kMoveFileAway, "Move it away, or choose another --output-dir."},
      {kVerification, "--verify-every"},
      {kMovingAverage, "--model-ema"},
      {kReferencePath, "--reference"},
  };
}

}  // namespace ddp

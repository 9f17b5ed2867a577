"""What the benchmarks on several nodes train, and how SLURM starts PyTorch DDP beside it."""

import sys
from dataclasses import dataclass
from pathlib import Path

from contest import TOKENS, VOCABULARY, bert_flags
from harness import peer, write_corpus, write_noise

AS_TORCHRUN = 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID exec "$@"'


@dataclass
class Job:
    flags: str
    files: str  # what is made up: mnist, cifar10, imagenet or text
    batch: int  # of a rank
    steps: int  # of an epoch

    def make_up(self, folder: Path, ranks: int) -> list[str]:
        """Writes an epoch of samples, and returns the flags that train on them."""
        samples = ranks * self.batch * self.steps
        flags = [*self.flags.split(), "--batch_size", str(self.batch), "--data_dir", str(folder)]
        if self.files != "text":
            write_noise(folder, self.files, samples)
            return flags
        write_corpus(folder, samples, TOKENS, VOCABULARY)
        return [*flags, f"--eval-interval={self.steps}", f"--vocab-file={folder}/vocab.txt"]

    def pytorch(self, host: str, port: int) -> list[str]:
        """The command of each task."""
        script = peer("bert" if self.files == "text" else "pytorch")
        rendezvous = ["env", f"MASTER_ADDR={host}", f"MASTER_PORT={port}"]
        return [*rendezvous, "sh", "-c", AS_TORCHRUN, "sh", sys.executable, script]


JOBS = {
    "mlp": Job("--model mlp", "mnist", 64, 300),
    "resnet18": Job("--model resnet18 --dataset cifar10", "cifar10", 256, 10),
    "resnet50": Job("--model resnet50", "imagenet", 32, 4),
    "deit_tiny": Job("--model deit_tiny_patch16_224 --optimizer adamw", "imagenet", 64, 4),
    "deit_small": Job("--model deit_small_patch16_224 --optimizer adamw", "imagenet", 64, 4),
    "bert": Job(f"--model bert {bert_flags(4, 256)}", "text", 32, 10),
    "bert_base": Job(f"--model bert {bert_flags(12, 768)}", "text", 32, 10),
}

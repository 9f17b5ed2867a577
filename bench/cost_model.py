"""Predicts the time of a data-parallel step, and the share of it that is work.

The defaults are round figures for GPUs on InfiniBand, and none was measured. `ddp_mnist check`
gives your cluster's latency and bandwidth, and jobs/bench.sbatch the step of one rank.
"""

import argparse
import math
from dataclasses import dataclass

from harness import at_least, print_table


@dataclass
class Model:
    parameters: int
    first_layer: int  # its gradients come when backward ends; BERT's are the embeddings
    backward: float = 2 / 3  # its part of a step's compute


MODELS = {
    "linear": Model(7850, 7850),
    "mlp": Model(235146, 200960),
    "resnet18": Model(11181642, 9408),
    "deit_tiny": Model(5526346, 147648),
    "bert": Model(11267900, 7945728),
    # With 1000 classes. The teacher's forward comes on top of the student's.
    "deit-job": Model(22354036, 295296, 2 / 4),
    "bert-job": Model(336297858, 31852544),
}


def usual_bucket_mb(model: Model) -> float:
    """As ddp_mnist chooses it."""
    return min(max(4 * model.parameters / 2**20 / 16, 1), 25)


def all_reduce_seconds(
    parameters: int, ranks: int, latency: float, bandwidth: float, bucket_mb: float = math.inf
) -> float:
    """An all-reduce is a reduce-scatter and an all-gather. Each takes log2(ranks) rounds a bucket
    at best, in which a rank sends all of the array but its own part."""
    buckets = max(math.ceil(4 * parameters / 2**20 / bucket_mb), 1)
    rounds = buckets * math.ceil(math.log2(ranks))
    return 2 * (rounds * latency + (ranks - 1) / ranks * 4 * parameters / bandwidth)


def step_seconds(
    model: Model, compute: float, all_reduce: float, bucket_mb: float, copying: float = 0
) -> float:
    """Buckets travel beside backward, but for the last, and for what backward is too short for.
    `copying` is the part of an all-reduce that takes the computing core, as TCP does."""
    last = min(max(model.first_layer, bucket_mb * 2**20 / 4) / model.parameters, 1)
    hidden = min((1 - last) * (all_reduce - copying), model.backward * compute)
    return compute + all_reduce - hidden


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("give a number above 0")
    return float(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", choices=list(MODELS), default="resnet18")
    parser.add_argument("--step-ms", type=positive, default=20, help="of one rank alone")
    parser.add_argument("--latency-us", type=positive, default=5, help="of a link, one way")
    parser.add_argument("--bandwidth", type=positive, default=20, help="bus bandwidth in GB/s")
    parser.add_argument("--bucket-mb", type=positive, help="by default as in ddp_mnist")
    parser.add_argument("--ranks", type=at_least(1), nargs="+", default=[8, 32, 128, 512])
    args = parser.parse_args()

    rows = []
    model, compute = MODELS[args.model], args.step_ms / 1e3
    link = args.latency_us / 1e6, args.bandwidth * 1e9
    for ranks in args.ranks:
        row = [ranks, f"{1e3 * all_reduce_seconds(model.parameters, ranks, *link):.3g}"]
        for bucket_mb in (math.inf, args.bucket_mb or usual_bucket_mb(model)):
            total = all_reduce_seconds(model.parameters, ranks, *link, bucket_mb)
            efficiency = compute / step_seconds(model, compute, total, bucket_mb)
            row.append(f"{efficiency * ranks:.1f} ({efficiency:.0%})")
        rows.append(row)
    print("PREDICTED, not measured. Each rank keeps its batch.\n")
    print_table(["ranks", "all-reduce, ms", "speed-up without overlap", "with buckets"], rows)


if __name__ == "__main__":
    main()

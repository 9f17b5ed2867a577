"""Predicts the time of a data-parallel step, and the share of it that is work.

The defaults are round figures for GPUs on InfiniBand, and none was measured. `ddp_mnist check`
gives your cluster's latency and bandwidth, and jobs/bench.sbatch the step of one rank.
"""

import argparse
import math

from harness import at_least, print_table

PARAMETERS = {"linear": 7850, "mlp": 235146, "resnet18": 11181642}  # with ten classes


def all_reduce_seconds(parameters: int, ranks: int, latency: float, bandwidth: float) -> float:
    """An all-reduce is a reduce-scatter and an all-gather. Each takes log2(ranks) rounds at best,
    in which a rank sends all of the array but its own part."""
    rounds = math.ceil(math.log2(ranks))
    return 2 * (rounds * latency + (ranks - 1) / ranks * 4 * parameters / bandwidth)


def step_seconds(compute: float, communication: float, overlap: bool) -> float:
    """At best the all-reduce runs beside all of backward, about two thirds of the compute."""
    return compute + max(0, communication - (2 / 3 * compute if overlap else 0))


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("give a number above 0")
    return float(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", choices=list(PARAMETERS), default="resnet18")
    parser.add_argument("--step-ms", type=positive, default=20, help="of one rank alone")
    parser.add_argument("--latency-us", type=positive, default=5, help="of a link, one way")
    parser.add_argument("--bandwidth", type=positive, default=20, help="bus bandwidth in GB/s")
    parser.add_argument("--ranks", type=at_least(1), nargs="+", default=[8, 32, 128, 512])
    args = parser.parse_args()

    rows = []
    compute = args.step_ms / 1e3
    for ranks in args.ranks:
        total = all_reduce_seconds(
            PARAMETERS[args.model], ranks, args.latency_us / 1e6, args.bandwidth * 1e9
        )
        row = [ranks, f"{1e3 * total:.3g}"]
        for overlap in (False, True):
            efficiency = compute / step_seconds(compute, total, overlap)
            row.append(f"{efficiency * ranks:.1f} ({efficiency:.0%})")
        rows.append(row)
    print("PREDICTED, not measured. Each rank keeps its batch.\n")
    print_table(["ranks", "all-reduce, ms", "speed-up without overlap", "with the most"], rows)


if __name__ == "__main__":
    main()

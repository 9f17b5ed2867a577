"""Prints the FLOP/s of a large matrix product on the GPU, or in a rehearsal of a small one."""

import argparse
import time

import torch
from torch_speed import set_up

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", required=True)
parser.add_argument("--precision", required=True)
args = parser.parse_args()
set_up(args)
side = 8192 if args.device == "cuda" else 64
kind = torch.bfloat16 if args.precision == "bf16" else torch.float32
factor = torch.rand(side, side, device=args.device, dtype=kind)


def seconds(products: int) -> float:
    start = time.perf_counter()
    for _ in range(products):
        product = factor @ factor
    product[0, 0].item()  # waits for the GPU
    return (time.perf_counter() - start) / products


print(2 * side**3 / min(seconds(10) for _ in range(3)))

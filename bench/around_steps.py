"""Times all but the steps of a BERT of 57 million parameters: starting, evaluating and saving.

Several programs, such as two releases, take turns.
"""

import argparse
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from contest import VOCABULARY, bert_flags
from harness import Result, at_least, print_table, write_corpus

TOKENS = 16
RUNS = {"one step": "--train-iters 1", "six saves": "--train-iters 6 --checkpoint-every 1"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("programs", nargs="*", default=["./ddp_mnist"])
    parser.add_argument("--rounds", type=at_least(1), default=3)
    parser.add_argument("--layers", type=at_least(1), default=13)
    parser.add_argument("--scratch", type=Path, default=Path("/dev/shm"), help="for the output")
    args = parser.parse_args()
    results: dict[tuple[str, str], Result] = defaultdict(Result)
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        text = Path(folder) / "text"
        write_corpus(text, 64, TOKENS, VOCABULARY)
        flags = f"--model bert {bert_flags(args.layers, 512, TOKENS)} --batch_size 2 --device cpu"
        data = ["--data_dir", str(text), "--vocab-file", str(text / "vocab.txt")]
        for _ in range(args.rounds):
            for run, length in RUNS.items():
                for program in args.programs:
                    command = [program, *f"{flags} {length}".split(), *data]
                    results[run, program].take_turn(command, Path(folder))
    print_table(
        ["run", "program", "seconds around the steps", "MB"],
        (
            [*key, f"{statistics.median(each.other_seconds):.2f}", f"{each.megabytes:.0f}"]
            for key, each in results.items()
        ),
    )


if __name__ == "__main__":
    main()

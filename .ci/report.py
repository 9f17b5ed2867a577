#!/usr/bin/env python3
"""report.py BUILD_DIR...: prints the slowest targets and tests, and judges the skipped tests."""

import sys
from pathlib import Path
from xml.etree import ElementTree

# What a test may give as the reason for its skip. Any other means that CI has lost a check.
ALLOWED_SKIPS = [
    "no NVIDIA driver was found",
    "this processor cannot run these kernels",
    "CIFAR10_DIR is not set",
]


def seconds_of_targets(build: Path) -> dict[str, float]:
    log = build / ".ninja_log"
    lines = log.read_text().splitlines()[1:] if log.exists() else []
    rows = (line.split("\t") for line in lines)
    return {f"{build}/{name}": (int(end) - int(start)) / 1000 for start, end, _, name, _ in rows}


def print_slowest(what: str, seconds: dict[str, float]) -> None:
    print(f"The ten slowest {what}, by the wall clock:")
    for name in sorted(seconds, key=seconds.__getitem__, reverse=True)[:10]:
        print(f"{seconds[name]:6.0f} s  {name}")


def main() -> int:
    targets: dict[str, float] = {}
    tests: dict[str, float] = {}
    lost = []
    for build in map(Path, sys.argv[1:]):
        targets |= seconds_of_targets(build)
        for test in ElementTree.parse(build / "tests.xml").iter("testcase"):
            name = f"{build}: {test.attrib['name']}"
            tests[name] = float(test.attrib["time"])
            output = test.findtext("system-out", "")
            has_run = test.attrib["status"] in ("run", "fail")
            if not has_run and not any(reason in output for reason in ALLOWED_SKIPS):
                lost.append(f"{name} did not run, for a reason that CI does not allow:\n{output}")
    print_slowest("targets", targets)
    print_slowest("tests", tests)
    for complaint in lost:
        print(complaint)
    return 1 if lost else 0


if __name__ == "__main__":
    sys.exit(main())

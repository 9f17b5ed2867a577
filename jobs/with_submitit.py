"""Submits ddp_mnist through submitit, a task for each GPU, and waits for it.

Flags that are not listed here go on to ddp_mnist. Logs are in runs/submitit/<job id>/.
"""

import argparse
from pathlib import Path

import submitit

PROGRAM = Path(__file__).absolute().parents[1] / "ddp_mnist"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--executor", choices=["slurm", "local"], help="slurm where it is found")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--gpus-per-node", type=int, default=4)
    parser.add_argument("--tasks-per-node", type=int, help="by default one for each GPU")
    options, flags = parser.parse_known_args()

    executor = submitit.AutoExecutor(folder="runs/submitit/%j", cluster=options.executor)
    executor.update_parameters(
        name="ddp_mnist",
        nodes=options.nodes,
        tasks_per_node=options.tasks_per_node or options.gpus_per_node or 1,
        timeout_min=10,
        stderr_to_stdout=True,
    )
    if options.gpus_per_node:
        executor.update_parameters(gpus_per_node=options.gpus_per_node)
    # Each task runs the command, which finds its rank in the task's environment.
    job = executor.submit(submitit.helpers.CommandFunction([str(PROGRAM), *flags]))
    print(f"job {job.job_id} logs to {job.paths.stdout}", flush=True)
    print(job.results()[0])


if __name__ == "__main__":
    main()

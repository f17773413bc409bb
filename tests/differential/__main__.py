"""Trains many drawn models with and without a way to save memory, and compares the results by value."""

import argparse
import collections
import hashlib
import importlib.metadata
import importlib.util
import json
import multiprocessing
import os
import sys
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import conftest  # noqa: F401  (the tests' environment, which the workers inherit)
from tests.differential import worker

_CASES_IN_A_PROCESS = 150  # TensorFlow never frees some of what it traces
_HERE = Path(__file__).resolve().parent
_AXES = ("mechanism", "mode", "precision")


def _seeds(text):
    ranges = ([int(end) for end in part.split(":")] for part in text.split(","))
    seeds = [seed for ends in ranges for seed in (range(*ends) if ends[1:] else ends)]
    if not seeds or min(seeds) < 0:
        raise argparse.ArgumentTypeError("give at least one seed, and none below 0")
    return list(dict.fromkeys(seeds))


def _log_of(library):
    """A file for this code and these versions alone, so that no seed is skipped for having passed on others."""
    sources = [path.read_bytes() for folder in (library, _HERE) for path in sorted(folder.rglob("*.py"))]
    versions = sorted(f"{each.name} {each.version}".encode() for each in importlib.metadata.distributions())
    digest = hashlib.sha256(b"".join([*sources, *versions, os.environ.get("KERAS_BACKEND", "").encode()])).hexdigest()
    return _HERE.parents[1] / "build" / "differential" / f"{digest[:12]}.jsonl"


def _work(waiting, record):
    """Takes seeds until none is left. A process that dies costs only its case."""
    while waiting:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            for _ in range(_CASES_IN_A_PROCESS):
                try:
                    seed = waiting.popleft()
                except IndexError:
                    return
                try:
                    record(process.submit(worker.check, seed).result())
                except BrokenExecutor:
                    record({"seed": seed, "verdict": "crashed", "report": "Its process died, or hung."})
                    break


def _summary(results):
    lines = [f"{'':16}{'cases':>6}{'tiled':>7}{'failed':>8}{'median error':>14}{'largest':>10}{'seconds':>9}"]
    for axis in _AXES:
        for value in sorted({result[axis] for result in results if axis in result}):
            own = [result for result in results if result.get(axis) == value]
            errors = sorted(result["error"] for result in own if result["verdict"] == "passed")
            median, largest = (errors[len(errors) // 2], errors[-1]) if errors else (float("nan"),) * 2
            seconds = sum(result["seconds"] for result in own) / len(own)
            counts = f"{len(own):6}{sum(result.get('tiled', False) for result in own):7}{len(own) - len(errors):8}"
            lines.append(f"{value:16}{counts}{median:14.0e}{largest:10.0e}{seconds:9.1f}")
        lines.append("")
    lines.append("Errors are of the updates in the cases that passed. Seconds are of the processor, for a mean case.")
    lines.append(f"Cases with a loop replayed through time: {sum(each.get('through time', False) for each in results)}")
    redraws = sum(result.get("redraws", 0) for result in results)
    lines.append(f"Models that could show nothing, and were replaced: {redraws}")
    for verdict in sorted({result["verdict"] for result in results}):
        seeds = [str(result["seed"]) for result in results if result["verdict"] == verdict]
        lines.append(
            f"{verdict}: {len(seeds)} of {len(results)}" + f", --seeds {','.join(seeds)}" * (verdict != "passed")
        )
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser("python -m tests.differential", description=__doc__)
    parser.add_argument("--seeds", type=_seeds, default="0:2000", help="such as 0:2000, or 7,31")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    parser.add_argument("--log", type=Path, help="a file of results to go on with (default: one for the present code)")
    arguments = parser.parse_args()
    library = Path(importlib.util.find_spec("zoo").origin).parent
    log, results = arguments.log or _log_of(library), {}
    log.parent.mkdir(parents=True, exist_ok=True)
    print(f"Testing {library}. Results are added to {log}, and seeds that passed there are skipped.\n", flush=True)
    if log.exists():
        results = {result["seed"]: result for result in map(json.loads, log.read_text().splitlines())}

    def record(result):
        results[result["seed"]] = result
        with log.open("a") as file:
            file.write(json.dumps(result) + "\n")
        if result["verdict"] != "passed":
            print(worker.described(result), end="\n\n", flush=True)

    waiting = collections.deque(seed for seed in arguments.seeds if results.get(seed, {}).get("verdict") != "passed")
    with ThreadPoolExecutor(arguments.jobs) as threads:
        try:
            for job in [threads.submit(_work, waiting, record) for _ in range(arguments.jobs)]:
                job.result()
        finally:
            waiting.clear()  # so that Ctrl-C ends the threads
    asked = [results[seed] for seed in arguments.seeds]
    if len(asked) == 1 and asked[0]["verdict"] == "passed":
        print(worker.described(asked[0]), end="\n\n")
    print(_summary(asked))
    return any(result["verdict"] != "passed" for result in asked)


if __name__ == "__main__":
    sys.exit(main())

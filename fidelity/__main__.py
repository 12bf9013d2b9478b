"""Runs each file in a process of its own, and prints the table."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from fidelity import results
from fidelity.parts import PARTS, Part
from fidelity.results import ENDED, FAILED, PASSED, Result


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m fidelity", description="Run Graphcore's tests and programs.")
    parser.add_argument("sources", type=Path, help="the folder that holds Graphcore's checkouts")
    parser.add_argument("--part", action="append", choices=PARTS, help="a row of the table (default: all)")
    parser.add_argument("--only", default="", help="run only the files whose paths contain this")
    parser.add_argument("--results", type=Path, default=Path("build/fidelity"), help="where results and logs are kept")
    parser.add_argument("--retry", action="store_true", help="run again what failed")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for each file (default: %(default)s)")
    options = parser.parse_args(argv)
    sources, record = options.sources.resolve(), options.results.resolve() / "results.jsonl"
    parts = [(PARTS[name], PARTS[name].files(sources)) for name in options.part or PARTS]
    if not importlib.metadata.version("tensorflow").startswith("2.6."):
        raise SystemExit("Graphcore's code needs TensorFlow 2.6. The Makefile says how to set up that environment.")
    record.parent.mkdir(parents=True, exist_ok=True)
    for part, files in parts:
        for file, arguments in files.items():
            known = {case: result.outcome for (of, case), result in results.read(record).items() if of == file}
            if options.only in file and ("" not in known or (options.retry and FAILED in known.values())):
                print(file, file=sys.stderr, flush=True)
                done = [case for case, outcome in known.items() if not (options.retry and outcome == FAILED)]
                _run(part, sources, file, done if part.is_tests else arguments, record, options.timeout).add_to(record)
    print(_report(parts, list(results.read(record).values())))


def _run(part: Part, sources: Path, file: str, arguments: list[str], record: Path, timeout: float) -> Result:
    """Run a file in a copy of its folder, since programs write beside themselves."""
    log = record.with_name(file.replace("/", "-") + ".log")
    paths = [str(Path(__file__).parents[1]), str(sources / "ipu_tensorflow_addons"), os.environ.get("PYTHONPATH", "")]
    with tempfile.TemporaryDirectory() as scratch, log.open("w") as output:
        folder = shutil.copytree((sources / file).parent, Path(scratch, "folder"))
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), "IPU_OPTIM_BACKEND": "cpu"}
        environment.update(HOME=scratch, TMPDIR=scratch, TF_IPU_COUNT="16", WANDB_MODE="disabled", MPLBACKEND="agg")
        runner = ["fidelity.run_tests", str(sources), str(record)] if part.is_tests else ["fidelity.run_program"]
        command = [sys.executable, "-m", *runner, file, *arguments]
        try:
            subprocess.run(
                command, cwd=folder, env=environment, stdout=output, stderr=output, timeout=timeout, check=True
            )
        except subprocess.TimeoutExpired:
            return Result(file, "", FAILED, f"It did not end in {timeout:g} seconds.")
        except subprocess.CalledProcessError as error:
            lines = log.read_text(errors="replace").splitlines()
            named = [line.strip() for line in lines if "Error: " in line or "error: " in line]
            return Result(file, "", FAILED, named[-1][:300] if named else f"It ended with status {error.returncode}.")
    return Result(file, "", ENDED if part.is_tests else PASSED)


def _report(parts: list[tuple[Part, dict[str, list[str]]]], known: list[Result]) -> str:
    failures, rows = [], ["| Graphcore's | Passed |", "|---|---|"]
    for part, files in parts:
        own = [result for result in known if result.file in files]
        failed = [result for result in own if result.outcome == FAILED]
        passed = sum(result.outcome == PASSED for result in own)
        waiting = len(files) - sum(not result.case for result in own)
        unfinished = f", with {waiting} of {len(files)} files still to run" if waiting else ""
        rows.append(f"| {part.title} | {passed} of {passed + len(failed)}{unfinished} |")
        failures += [f"{' '.join(filter(None, [each.file, each.case]))}: {each.reason}" for each in failed]
    return "\n".join([*failures, "", *rows])


if __name__ == "__main__":
    main()

"""The steps of `scripts/gpu-check`, and running one of them in a process of its own."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from tests.gpu.machine import ROOT

stopping = threading.Event()  # Ends the running steps, which Ctrl-C does not reach.


@dataclass(frozen=True)
class Tests:
    name: str
    file: str
    keywords: str = ""  # For pytest's -k.


@dataclass(frozen=True)
class Benchmark:
    name: str
    module: str
    on_a_card: str
    on_a_cpu: str
    gigabytes: int  # Free on the card.


_DEVICES = "tests/diffusers/test_devices.py"
# The longest come first, since they share the time.
TESTS = (
    Tests("Compiling: diffusers", _DEVICES, "compiling"),
    Tests("Compiling: native", "tests/gpu/test_native_kernels.py"),
    Tests("Parity: native", "tests/native/test_parity.py"),
    Tests("Parity: transformers", "tests/ar/test_parity.py", "not real_chat_model"),  # It would download.
    Tests("Parity: diffusers", "tests/diffusers/test_parity.py"),
    Tests("Demo", "tests/demo/test_demo_job.py"),
    Tests("FP8 and half precision: native", "tests/native/test_devices.py"),
    Tests("Out of memory", _DEVICES, "memory"),
    Tests("Offloading", _DEVICES, "offloading"),
    Tests("Half precision, NF4, two cards", _DEVICES, "not (compiling or memory or offloading)"),
    Tests("LoRAs", "tests/diffusers/test_lora.py", "trained_models_picture"),
)
BENCHMARKS = (
    Benchmark("Benchmark: images", "benchmarks.images", "--model gpu --short", "--short", 20),
    Benchmark("Benchmark: HunyuanImage-3", "benchmarks.hunyuan_gpu", "--short", "--short --toy", 35),
)


@dataclass(frozen=True)
class Outcome:
    name: str
    verdict: str  # passed, skipped, FAILED or TIMED OUT
    detail: str = ""
    seconds: float = 0
    printed: str = ""  # A benchmark's figures.
    log: str = ""

    @property
    def is_bad(self) -> bool:
        return self.verdict not in ("passed", "skipped")


def run_tests(
    step: Tests, options: Sequence[str], environment: Mapping[str, str], deadline: float, folder: Path
) -> Outcome:
    report = folder / "junit.xml"
    command = ["pytest", step.file, "-k", step.keywords, *options, f"--junitxml={report}"]
    code, seconds, printed, errors = _run(command, environment, deadline, folder)
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    faults = [(case, fault) for case in cases for fault in case if fault.tag in ("failure", "error")]
    skips = [skip.get("message", "") for case in cases for skip in case.iter("skipped")]
    passed = sum(all(part.tag not in ("failure", "error", "skipped") for part in case) for case in cases)
    details = [f"{passed} passed"] * bool(cases)
    if skips:
        details.append(f"{len(skips)} skipped ({'; '.join(dict.fromkeys(skips))})")
    if faults:
        case, fault = faults[0]
        # For an error in collecting, the cause is only at the end of the text.
        cause = fault.get("message") if fault.tag == "failure" else _last_error(fault.text or "")
        details.insert(0, f"{len(faults)} failed, first {case.get('name')}: {cause}")
    elif code != 0:
        details.insert(0, _last_line(printed if code is None else errors or printed))
    verdict = "skipped" if code == 0 and not passed else _verdict(code)
    return Outcome(step.name, verdict, ", ".join(details), seconds, log=printed + errors)


def run_benchmark(
    step: Benchmark, arguments: str, environment: Mapping[str, str], deadline: float, folder: Path
) -> Outcome:
    code, seconds, printed, errors = _run([step.module, *arguments.split()], environment, deadline, folder)
    detail = "figures below" if code == 0 else _last_line(errors)
    return Outcome(step.name, _verdict(code), detail, seconds, printed, printed + errors)


def _run(
    module: Sequence[str], environment: Mapping[str, str], deadline: float, folder: Path
) -> tuple[int | None, float, str, str]:
    """The exit code, which is None past the deadline, then the seconds taken, stdout and stderr."""
    began, code = time.monotonic(), None
    if began >= deadline or stopping.is_set():
        return None, 0, "There was no time left to start it.", ""
    folder.mkdir()
    with open(folder / "out", "w") as out, open(folder / "err", "w") as err:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", *module],
            cwd=ROOT,
            env={**environment, "TMPDIR": str(folder)},  # So that a killed step leaves no files.
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            start_new_session=True,
        )
    try:
        while (code := process.poll()) is None and time.monotonic() < deadline and not stopping.wait(0.1):
            pass
    finally:
        with suppress(ProcessLookupError):  # Its workers too, which would keep the card.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    printed, errors = ((folder / name).read_text(errors="replace") for name in ("out", "err"))
    return code, time.monotonic() - began, printed, errors


def _verdict(code: int | None) -> str:
    return "passed" if code == 0 else "TIMED OUT" if code is None else "FAILED"


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _last_error(text: str) -> str:
    """Pytest starts an exception's lines with E."""
    lines = [line[1:].strip() for line in text.splitlines() if line.startswith("E ")]
    return lines[-1] if lines else _last_line(text)

"""Two arms in A B B A order, each run in a fresh process, so that a drift of the machine falls on both alike."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from steelyard.bench.measure import Workload
from steelyard.bench.record import PHASES, Against, Record, parse
from steelyard.errors import BadUsage, Refused
from steelyard.signals import GRACE_S, cleaning_up, uninterrupted


@dataclass(frozen=True)
class Run:
    tok_s: dict[str, float]
    greedy_token_ids: list[int] | None
    printed: Any = None


@dataclass(frozen=True)
class Arm:
    """One side of an A/B benchmark: a command that prints its rates as JSON."""

    command: list[str]
    model: str
    llama: bool = False

    @property
    def label(self) -> str:
        this_steelyard = self.command[0] == sys.executable
        return shlex.join(["steelyard", *self.command[3:]] if this_steelyard else self.command)

    @property
    def words(self) -> list[str]:
        """Everything on its command line that could name a file."""
        arguments = self.command[1:] if self.llama else self.command[self.command.index("bench") + 1 :]
        values = [word.partition("=")[2] if word.startswith("-") else word for word in arguments]
        return [shutil.which(self.command[0]) or "", *values]

    def run(self) -> Run:
        try:
            result = _run_to_the_end(self.command)
        except OSError as error:
            raise BadUsage(f"{self.command[0]} cannot be run: {error.strerror}") from error
        if result.returncode < 0:  # what it last printed is then seldom the cause
            raise Refused(f"`{shlex.join(self.command)}` was ended by a signal: {signal.strsignal(-result.returncode)}")
        if result.returncode:
            failure = BadUsage if result.returncode == 2 else Refused
            raise failure(f"`{shlex.join(self.command)}` failed: {' '.join(result.stderr.strip().splitlines()[-3:])}")
        try:
            return self._parse(json.loads(result.stdout))
        except (ValueError, KeyError, TypeError) as error:
            raise BadUsage(f"`{shlex.join(self.command)}` printed no benchmark's JSON") from error

    def _parse(self, printed: Any) -> Run:
        if self.llama:
            return Run({"prefill" if test["n_prompt"] else "decode": float(test["avg_ts"]) for test in printed}, None)
        rates = {phase: float(printed[phase]["tok_s"]) for phase in PHASES if printed.get(phase, {}).get("tok_s")}
        return Run(rates, printed.get("greedy_token_ids"), printed)


def _run_to_the_end(command: list[str]) -> subprocess.CompletedProcess[str]:
    """Run a child that never outlives the command. It is asked to end, so that it ends its own children."""
    pipe = subprocess.PIPE
    with ExitStack() as stack:
        with uninterrupted():  # or a signal could come between the child's start and its cleanup's
            child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True, errors="replace"
            )
            stack.enter_context(child)
            stack.enter_context(cleaning_up(child.kill))
        try:
            stdout, stderr = child.communicate()
        finally:
            child.terminate()
            with suppress(subprocess.TimeoutExpired):
                child.wait(GRACE_S / 2)
    return subprocess.CompletedProcess(command, child.returncode, stdout, stderr)


def steelyard_arm(model: str, flags: Sequence[str], executable: str | None = None) -> Arm:
    program = [executable] if executable else [sys.executable, "-m", "steelyard"]
    return Arm([*program, "bench", model, *flags, "--json"], model)


def other_arm(
    text: str, model: str, flags: Sequence[str], workload: Workload, batch: int, gpu: bool, threads: int
) -> Arm:
    """Parse `--against`, which is [EXECUTABLE] [MODEL] [FLAGS]. What it leaves out is as in the first arm."""
    try:
        words = [text] if Path(text).exists() else shlex.split(text)
    except (ValueError, OSError) as error:
        raise BadUsage(f"--against is {text!r:.80}: {error}") from error
    # A model on a mounted drive may be marked executable too.
    executable = words.pop(0) if words and not words[0].endswith(".gguf") and shutil.which(words[0]) else None
    if not executable and words and Path(words[0]).name == "llama-bench":
        raise BadUsage(f"{words[0]} was not found, or is not executable; build llama.cpp, and give that program's path")
    if words and not words[0].startswith("-"):
        model = words.pop(0)
        if Path(model).exists():  # a revision is of a model on the hub
            flags = [flag for flag in flags if not flag.startswith("--revision=")]
    if saves := [word for word in words if word.partition("=")[0] == "--save"]:
        raise BadUsage(f"{saves[0]} does not belong in --against; the first arm's --save records both")
    if not (executable and "llama-bench" in Path(executable).name):
        return steelyard_arm(model, [*flags, *words], executable)
    if workload.mixed or batch > 1 or not Path(model).is_file():
        raise BadUsage("llama-bench times one sequence of a GGUF file here; give its path after llama-bench's own")
    sizes = {"-p": workload.prompt, "-n": workload.generate, "-d": workload.depth, "-r": workload.repeats}
    settings = {"-m": model, **sizes, "-t": threads, "-ngl": 999 if gpu else 0, "-o": "json"}
    if repeated := settings.keys() & set(words):
        raise BadUsage(f"llama-bench takes {', '.join(sorted(repeated))} from the first arm; leave that out")
    return Arm([executable, *(str(word) for pair in settings.items() for word in pair), *words], model, llama=True)


def interleave(a: Arm, b: Arm, rounds: int, tick: Callable[[], None] = lambda: None) -> tuple[Against, list[Run]]:
    """Run the arms in A B B A order. Returns the comparison, and A's runs."""
    a_runs: list[Run] = []
    b_runs: list[Run] = []
    for arm, runs in [(a, a_runs), (b, b_runs), (b, b_runs), (a, a_runs)] * rounds:
        runs.append(arm.run())
        tick()
    shared = [phase for phase in PHASES if all(phase in run.tok_s for run in a_runs + b_runs)]
    a_tok_s = {phase: [run.tok_s[phase] for run in a_runs] for phase in shared}
    b_tok_s = {phase: [run.tok_s[phase] for run in b_runs] for phase in shared}
    first = a_runs[0].greedy_token_ids
    second = b_runs[0].greedy_token_ids
    agree = all(x == y for x, y in zip(first, second, strict=False)) if first and second else None
    return Against(b.label, a_tok_s, b_tok_s, agree), a_runs


def pooled(runs: Sequence[Run], against: Against) -> Record:
    """One record with the samples of all A's runs. It takes the peaks of the run that found them highest."""
    records = [parse(run.printed, "the first arm") for run in runs]
    base = max(records, key=lambda record: record.machine.bandwidth or 0)
    phases: dict[str, Any] = {
        name: replace(phase, seconds=[seconds for record in records for seconds in record.phases[name].seconds])
        for name, phase in base.phases.items()
    }
    return replace(base, **phases, against=against)

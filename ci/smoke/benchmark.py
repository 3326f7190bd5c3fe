"""Times a training step in bf16: ours, and DALLE2-pytorch's with and without torch.compile, in alternating rounds."""

import math
import statistics
import time
from typing import NamedTuple

from smoke.benchmark_cases import Case, our_arguments
from smoke.commands import Failed, NotRun, require
from smoke.peer import Peer, started_peer
from smoke.session import Session

OURS = "dalle2"
OURS_AUTOTUNED = "dalle2 with train.deterministic=false"
EAGER = "DALLE2-pytorch, eager"
COMPILED = "DALLE2-pytorch with torch.compile"
# The compiler comes last, so that the others have a round even if it takes all the time that is left.
CONTENDERS = (OURS, OURS_AUTOTUNED, EAGER, COMPILED)


class Schedule(NamedTuple):
    rounds: int  # Fewer are taken if the part's time would not last.
    warm_up: int  # Steps in a round that are not timed.
    steps: int  # Those that are. Both sides update their EMA at every tenth.
    product_side: int  # Of the matrix product that MFU is measured against.


FULL = Schedule(rounds=3, warm_up=10, steps=30, product_side=8192)
SCALED_DOWN = Schedule(rounds=2, warm_up=1, steps=2, product_side=128)


class Measurement(NamedTuple):
    samples_per_s: float
    peak_mib: float | None  # What PyTorch's allocator reserved on the device.
    data_wait_share: float = 0
    warm_up_s: float = 0


def _sized(session: Session, case: Case) -> tuple[Case, Schedule]:
    return (case.scaled_down(), SCALED_DOWN) if session.target.scaled_down else (case, FULL)


def _measure_peer(peer: Peer, case: Case, schedule: Schedule, compiled: bool) -> Measurement:
    answer = peer.call("time_steps", warm_up=schedule.warm_up, steps=schedule.steps, compiled=compiled)
    require(all(map(math.isfinite, answer["losses"])), "A loss of the peer is not finite.")
    require(not compiled or answer["graphs"] > 0, "torch.compile compiled nothing.")
    rate = case.batch * schedule.steps / answer["seconds"]
    return Measurement(rate, answer["peak_mib"], warm_up_s=answer["warm_up_s"])


def compiles(session: Session, case: Case) -> str:
    """Fills torch.compile's cache on the disk, so that the benchmark's own part need not wait for the compiler."""
    session.need_peer()
    case, schedule = _sized(session, case)
    with started_peer(session, case) as peer:
        seconds = _measure_peer(peer, case, schedule._replace(warm_up=1, steps=1), compiled=True).warm_up_s
    return f"The first step took {seconds:.0f} s with the {session.target.compile_backend} back end."


class Benchmark:
    """The first call of `result` runs all the rounds."""

    def __init__(self, session: Session, case: Case) -> None:
        self._session = session
        self._case, self._schedule = _sized(session, case)
        self._has_run = False
        self._measurements: dict[str, list[Measurement]] = {name: [] for name in CONTENDERS}
        self._errors: dict[str, Failed | NotRun] = {}
        self._gflop_a_sample = self._peak_gflop_per_s = math.nan
        self._peer_summary = ""

    def result(self, contender: str) -> str:
        if not self._has_run:
            self._has_run = True
            try:
                self._run()
            except (Failed, NotRun) as error:
                self._errors = dict.fromkeys(CONTENDERS, error)
        if contender in self._errors:
            raise self._errors[contender]
        return self._describe(contender)

    def _run(self) -> None:
        session = self._session
        session.need_peer()
        arguments = our_arguments(session, self._case)
        dry_run = session.dry_run(*arguments)
        self._gflop_a_sample = dry_run.gflop_a_sample()
        with started_peer(session, self._case) as peer:
            self._peer_summary = peer.check_model(dry_run.parameters())
            self._peak_gflop_per_s = peer.call("time_product", side=self._schedule.product_side)["gflop_per_s"]
            for _ in range(self._schedule.rounds):
                if 1.5 * self._take_round(peer, arguments) > session.commands.seconds_left():
                    break

    def _take_round(self, peer: Peer, arguments: list[str]) -> float:
        """Returns the seconds that another round would take."""
        start, compile_s = time.monotonic(), 0.0
        for contender in CONTENDERS:
            if contender in self._errors:
                continue
            try:
                if contender in (EAGER, COMPILED):
                    measurement = _measure_peer(peer, self._case, self._schedule, compiled=contender == COMPILED)
                else:
                    measurement = self._measure_ours(*arguments, f"train.deterministic={contender == OURS}".lower())
            except (Failed, NotRun) as error:
                # A worker that died in the compiler cannot run eagerly again, but its eager rounds so far stand.
                self._errors[contender] = error
                if contender == COMPILED:
                    return math.inf
                continue
            self._measurements[contender].append(measurement)
            compile_s = measurement.warm_up_s if contender == COMPILED else 0
        return time.monotonic() - start - compile_s

    def _measure_ours(self, *arguments: str) -> Measurement:
        warm_up, steps, batch = self._schedule.warm_up, self._schedule.steps, self._case.batch
        run = self._session.first_steps(warm_up + steps, *arguments)
        require(run.precision() == "bf16", f"The run was in {run.precision()}.")
        require(all(map(math.isfinite, run.values("loss"))), "A loss is not finite.")
        seconds = sum(batch / rate for rate in run.values("samples_per_s")[warm_up:])
        peak_mib = None if self._session.target.device == "cpu" else max(run.values("peak_device_mib"))
        return Measurement(batch * steps / seconds, peak_mib, sum(run.values("data_wait_s")[warm_up:]) / seconds)

    def _describe(self, contender: str) -> str:
        rounds = self._measurements[contender]
        rates = [one.samples_per_s for one in rounds]
        gflop_per_s, peak = statistics.median(rates) * self._gflop_a_sample, self._peak_gflop_per_s
        sentences = [
            f"{_spread(rates, '.1f')} samples a second at batch {self._case.batch}, in {len(rounds)} of "
            f"{self._schedule.rounds} rounds.",
            f"MFU {gflop_per_s / peak:.1%}: {gflop_per_s:,.1f} of {peak:,.1f} GFLOP/s.",
        ]
        if peaks := [one.peak_mib for one in rounds if one.peak_mib is not None]:
            sentences.append(f"Device memory {max(peaks):,.0f} MiB.")
        if contender in (OURS, OURS_AUTOTUNED):
            for other, name in (EAGER, "eager"), (COMPILED, "compiled"):
                pairs = zip(rounds, self._measurements[other], strict=False)
                if ratios := [ours.samples_per_s / theirs.samples_per_s for ours, theirs in pairs]:
                    sentences.append(f"{_spread(ratios, '.2f')} times the {name} peer's speed.")
            sentences.append(f"It waited for data {max(one.data_wait_share for one in rounds):.0%} of the time.")
        elif contender == COMPILED:
            backend = self._session.target.compile_backend
            sentences.append(f"Compiling with {backend} and warming up took {rounds[0].warm_up_s:.0f} s.")
        else:
            sentences.append(f"{self._peer_summary}.")
        return " ".join(sentences)


def _spread(values: list[float], form: str) -> str:
    """The median and the range."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"

"""The smoke test's parts and their checks, most important first."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from smoke import benchmark
from smoke import inference_checks as inference
from smoke import training_checks as training
from smoke.benchmark_cases import DECODER_64PX, PRIOR_VIT_L14, Case
from smoke.comparisons import FP32, SIXTEEN_BITS, TF32
from smoke.families import (
    BITWISE_LAYOUTS,
    DALLE,
    DECODER,
    FAMILIES,
    FULL_SIZE,
    IMAGEN,
    LAYOUTS,
    TWO_STAGES,
    ZERO_3,
    Layout,
)
from smoke.session import Session

# Each check has its name, and a function that fails or returns what it found.
Checks = Iterator[tuple[str, Callable[[], str]]]
OTHER_FAMILIES = [family for family in FAMILIES if family != DECODER]
FP16 = "train.precision=fp16"
AUTOTUNED = "train.deterministic=false"


class Part(NamedTuple):
    name: str
    summary: str
    checks: Callable[[Session], Checks]
    needs_peer: bool = False


def _first(session: Session) -> Checks:
    follows = partial(training.follows_the_cpu, session, DECODER)
    yield "doctor finds the GPU", partial(training.doctor_finds_the_gpu, session)
    yield "each kernel agrees with its plain form", partial(training.kernels_agree, session)
    yield "decoder: fp32 follows the CPU", partial(follows, FP32, training.NO_TF32)
    yield "decoder: TF32 follows the CPU", partial(follows, TF32)
    yield "decoder: bf16 follows the CPU", partial(follows, SIXTEEN_BITS, "train.precision=bf16")
    yield "decoder: fp16 follows the CPU", partial(follows, SIXTEEN_BITS, FP16)
    yield "decoder: autotuned kernels follow the CPU", partial(follows, SIXTEEN_BITS, session.amp, AUTOTUNED)
    for name, overrides in ("TF32", ()), ("amp", (session.amp,)), ("fp16", (FP16,)):
        yield f"decoder: {name} resumes exactly", partial(training.resumes_exactly, session, DECODER, *overrides)
    yield "decoder_small learns", partial(training.learns, session)
    yield "the profiler times a step", partial(training.profiles, session)


def _families(session: Session) -> Checks:
    for family in OTHER_FAMILIES:
        follows = partial(training.follows_the_cpu, session, family)
        yield f"{family.name}: fp32 follows the CPU", partial(follows, FP32, training.NO_TF32)
        yield f"{family.name}: amp follows the CPU", partial(follows, SIXTEEN_BITS, session.amp)


def _on(layout: Layout) -> str:
    return f"{layout.name} on {layout.ranks} {'GPU' if layout.ranks == 1 else 'GPUs'}"


def _layouts(session: Session) -> Checks:
    yield "doctor times an all-reduce", partial(training.doctor_times_an_all_reduce, session)
    follows = partial(training.follows_one_rank, session, DECODER)
    for layout in LAYOUTS:
        yield f"{_on(layout)} follows the plain run", partial(follows, layout)
    for layout in ZERO_3, TWO_STAGES:
        yield f"{_on(layout)} follows it in amp", partial(follows, layout, in_16_bits=True)


def _ranks(session: Session) -> Checks:
    for layout in BITWISE_LAYOUTS:
        yield f"train.bitwise: {_on(layout)}", partial(training.has_the_bits_of_one_rank, session, layout)
    for family in OTHER_FAMILIES:
        yield f"{family.name}: {_on(ZERO_3)}", partial(training.follows_one_rank, session, family, ZERO_3)


def _sampling(session: Session) -> Checks:
    samples = partial(inference.samples_as_the_cpu, session)
    for family in FAMILIES:
        if family.sample:
            yield f"{family.name}: sample follows the CPU", partial(samples, family)
    yield "decoder: sample in amp follows the CPU", partial(samples, DECODER, in_16_bits=True)
    # A VAE's tokens are an argmax, which 16 bits would change.
    for encoder, family, in_16_bits in ("CLIP", DECODER, True), ("T5", IMAGEN, True), ("VAE", DALLE, False):
        yield f"{encoder}: embed follows the CPU", partial(inference.embeds_as_the_cpu, session, family, in_16_bits)
    yield "training takes all six scores", partial(inference.scores_while_training, session)
    yield "evaluate's scores are the CPU's", partial(inference.scores_as_the_cpu, session)


def _resume(session: Session) -> Checks:
    for family in OTHER_FAMILIES:
        yield f"{family.name}: amp resumes exactly", partial(training.resumes_exactly, session, family, session.amp)


def _fp16(session: Session) -> Checks:
    for family in OTHER_FAMILIES:
        follows = partial(training.follows_the_cpu, session, family, SIXTEEN_BITS, FP16, AUTOTUNED)
        yield f"{family.name}: fp16 with autotuned kernels follows the CPU", follows


def _memory(session: Session) -> Checks:
    for config in FULL_SIZE:
        name = f"{config.config}, stage {config.stage}" if config.stage else config.config
        yield f"{name}: --dry_run predicts the peak", partial(training.takes_the_predicted_memory, session, config)


def _sanitizer(session: Session) -> Checks:
    for tool in "memcheck", "racecheck", "synccheck":
        command = ("compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--kernel-name=kns=dalle2_")
        yield f"the kernels pass compute-sanitizer's {tool}", partial(training.kernels_agree, session, *command)


def _compile(session: Session) -> Checks:
    yield "torch.compile compiles the peer's decoder_64px", partial(benchmark.compiles, session, DECODER_64PX)


def _benchmark(case: Case, session: Session) -> Checks:
    rounds = benchmark.Benchmark(session, case)
    for contender in benchmark.CONTENDERS:
        yield f"{case.name} in bf16: {contender}", partial(rounds.result, contender)


PARTS = (
    Part("first", "doctor, and a decoder in every precision, with resumes, learning and the profiler", _first),
    Part("families", "the other families in fp32 and in amp", _families),
    Part("layouts", "a decoder in every layout", _layouts),
    Part("ranks", "train.bitwise, and the other families under ZeRO-3", _ranks),
    Part("sampling", "sample, embed and the scores", _sampling),
    Part("resume", "exact resumes of the other families", _resume),
    Part("fp16", "the other families in fp16, with train.deterministic=false", _fp16),
    Part("memory", "--dry_run against the peak of each full-size config", _memory),
    Part("compile", "fills torch.compile's cache for the next part", _compile, needs_peer=True),
    Part(
        "benchmark-decoder", "decoder_64px against DALLE2-pytorch", partial(_benchmark, DECODER_64PX), needs_peer=True
    ),
    Part(
        "benchmark-prior", "prior_vit_l14 against DALLE2-pytorch", partial(_benchmark, PRIOR_VIT_L14), needs_peer=True
    ),
    Part("sanitizer", "our kernels under compute-sanitizer", _sanitizer),
)


def select(words: str) -> list[Part]:
    """Takes names, numbers from 1 and ranges such as 2-4, between commas. Raises ValueError for anything else."""
    names = [part.name for part in PARTS]
    numbers: set[int] = set()
    for word in words.split(","):
        first, _, last = word.partition("-")
        if word in names:
            numbers.add(names.index(word) + 1)
        elif first.isdecimal() and (last or first).isdecimal() and 1 <= int(first) <= int(last or first) <= len(PARTS):
            numbers.update(range(int(first), int(last or first) + 1))
        else:
            raise ValueError(f"'{word}' is not a part. The parts are 1-{len(PARTS)}, or {', '.join(names)}.")
    return [PARTS[number - 1] for number in sorted(numbers)]

"""Keeps the checks' results, and writes them as table.md after each one, so that a killed test leaves its table."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

PASSED, REHEARSED, FAILED, NOT_RUN = "passed", "rehearsed", "FAILED", "not run"
EXIT_PASSED, EXIT_FAILED, EXIT_REHEARSED = 0, 1, 3


class Row(NamedTuple):
    part: str
    check: str
    result: str
    seconds: float
    finding: str


class Table:
    def __init__(self, file: Path, rehearsal: str, notes: list[str]) -> None:
        """`rehearsal` says what stands in for the GPU, and is empty in a real test."""
        self._file, self._rehearsal, self.notes = file, rehearsal, notes
        self._rows: list[Row] = []
        self._write("The test has not finished.")

    @property
    def success(self) -> str:
        """The result of a check that found nothing wrong."""
        return REHEARSED if self._rehearsal else PASSED

    def add(self, row: Row) -> None:
        self._rows.append(row)
        self._write("The test has not finished.")

    def finish(self) -> tuple[str, int]:
        """Returns the last line and the exit status."""
        counts = Counter(row.result for row in self._rows)
        line = f"{counts[PASSED]} passed, {counts[FAILED]} failed, {counts[NOT_RUN]} not run"
        if self._rehearsal:
            line = f"REHEARSAL {self._rehearsal}, which is not a pass: {counts[REHEARSED]} rehearsed, {line}"
        self._write(line)
        if counts[FAILED] or not counts[self.success]:
            return line, EXIT_FAILED
        return line, EXIT_REHEARSED if self._rehearsal else EXIT_PASSED

    def _write(self, last_line: str) -> None:
        lines = ["# GPU smoke test", ""]
        if self._rehearsal:
            lines = [f"# REHEARSAL of the GPU smoke test, {self._rehearsal}", ""]
            lines += ["No GPU was used. Nothing here is a pass, and no speed here is a GPU's.", ""]
        lines += [f"- {note}" for note in self.notes]
        lines += ["", "| Part | Check | Result | Seconds | Finding |", "|---|---|---|---|---|"]
        for row in self._rows:
            finding = row.finding.replace("|", r"\|")
            lines.append(f"| {row.part} | {row.check} | {row.result} | {row.seconds:.0f} | {finding} |")
        self._file.write_text("\n".join([*lines, "", last_line, ""]))

"""Writes docs/config.md from the comments of dalle2/config/*.proto. With --check it fails if that is out of date."""

import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FILES = ["config", "data", "watching", "models", "dalle1", "imagen", "dit", "site"]
FIELD = re.compile(r"(repeated )?([\w.]+) (\w+) = \d+(?: \[(.*)\])?;")
BOUNDS = {"at_least": "≥", "above": ">", "at_most": "≤", "below": "<"}
INTRODUCTION = """# Config reference

`tools/write_config_reference.py` writes this page from [the schemas](../dalle2/config). A config file is the text form
of [Config](#config) or of [Recipe](#recipe), and `key=value` on the command line overrides any key. A key with no
default is 0, false or empty. One with ↻ may change when a run resumes, and so may all within it. One with ✎ may
change with [`--amend` or `--from`](changing_a_run.md).
"""


@dataclass
class Declaration:
    kind: str
    name: str
    comment: str
    fields: list[tuple[re.Match[str], str]] = field(default_factory=list)
    values: dict[str, str] = field(default_factory=dict)


def read(path: Path) -> list[Declaration]:
    found: list[Declaration] = []
    enclosing: list[Declaration] = []
    comment: list[str] = []
    # The formatter moves long options to a line of their own.
    for line in map(str.strip, re.sub(r"\n +\[", " [", path.read_text()).splitlines()):
        if line.startswith("//"):
            comment.append(line[2:].strip())
            continue
        text, comment = " ".join(comment), []
        if opening := re.match(r"(message|enum|oneof) (\w+) \{", line):
            kind, name = opening.groups()
            if kind == "oneof":
                enclosing[-1].comment += f" The sections of `{name}` exclude one another. {text}"
                enclosing.append(enclosing[-1])
                continue
            found.append(Declaration(kind, f"{enclosing[-1].name}.{name}" if enclosing else name, text))
            if not line.endswith("}"):
                enclosing.append(found[-1])
        elif line == "}":
            enclosing.pop()
        elif match := FIELD.fullmatch(line):
            enclosing[-1].fields.append((match, text))
        elif enclosing and enclosing[-1].kind == "enum" and line:
            enclosing[-1].values[line.split()[0]] = text
        elif enclosing and line:
            sys.exit(f"{path}: cannot read the line '{line}'. Keep each field on one line.")
    return found


def plain(text: str) -> str:
    parts = text.strip().split("`")
    parts[::2] = [re.sub(r"([*<|\[~])", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts)


def row(match: re.Match[str], comment: str, scope: str, known: dict[str, Declaration]) -> str:
    repeated, kind, name, listed = match.groups()
    options = dict(re.findall(r"\(?(\w+)\)? = ([^,]+)", listed or ""))
    declared = known.get(f"{scope}.{kind}") or known.get(f"{scope.rpartition('.')[0]}.{kind}") or known.get(kind)
    if declared and declared.kind == "enum":
        kind = ", ".join(f"`{value}`" for value in declared.values)
        comment += "".join(f" `{value}`: {text}" for value, text in declared.values.items() if text)
    elif declared:
        kind = f"[{declared.name}](#{declared.name.lower().replace('.', '')})"
    kind += "".join(f", {sign} {options[key]}" for key, sign in BOUNDS.items() if key in options)
    mark = " ↻" if "may_change" in options else " ✎" if "may_amend" in options else ""
    key = f"`{name}`{mark}"
    return f"| {key} | {'list of ' if repeated else ''}{kind} | {options.get('default', '')} | {plain(comment)} |"


def main() -> None:
    known = {declared.name: declared for name in FILES for declared in read(ROOT / f"dalle2/config/{name}.proto")}
    lines = [INTRODUCTION]
    for message in (declared for declared in known.values() if declared.kind == "message"):
        lines += [f"## {message.name}\n", *([f"{plain(message.comment)}\n"] if message.comment else [])]
        if message.fields:
            lines += ["| Key | Type | Default | Meaning |", "|---|---|---|---|"]
            lines += [*(row(match, comment, message.name, known) for match, comment in message.fields), ""]
    page = ROOT / "docs/config.md"
    if "--check" not in sys.argv:
        page.write_text("\n".join(lines))
    elif page.read_text() != "\n".join(lines):
        sys.exit("docs/config.md is out of date. Run tools/python tools/write_config_reference.py.")


if __name__ == "__main__":
    main()

"""Rewrite the tables of flags in docs/command-line.md from the settings: python -m tools.write_flags"""

from pathlib import Path

from workerpool.cli.flags import described
from workerpool.http import HttpSettings
from workerpool.loadtest import LoadSettings
from workerpool.settings import Settings

PAGE = Path(__file__).parents[1] / "docs" / "command-line.md"
MARK = "<!-- The rest is written by tools/write_flags.py. -->\n"


def page() -> str:
    lines = [PAGE.read_text().partition(MARK)[0] + MARK]
    for title, struct in {"Engine": Settings, "HTTP": HttpSettings, "With `--test`": LoadSettings}.items():
        rows = [f"| `{flag}` | {meaning} |" for flag, meaning in described(struct).items()]
        lines += [f"## {title}\n", "| Flag | Meaning |", "|---|---|", *rows, ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())

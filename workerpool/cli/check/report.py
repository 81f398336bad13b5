"""The findings as plain text to paste into a bug report, and as JSON."""

import msgspec

from workerpool.findings import Findings

DROPPED = "dropped at start-up"


def table(findings: Findings) -> str:
    lines = [f"{label:10}{value}" for label, value in findings.about.items()]
    lines += ["", f"{'Against float32':24}{'dB':>8}{'needs':>8}"]
    for part in findings.parts:
        lines.append(f"{part.name:24}{part.db:8.1f}{part.least_db:8.0f}  {'ok' if part.is_right else 'WRONG'}")
    lines += [f"WRONG, and {DROPPED}: {reason}" for reason in findings.dropped]
    lines += ["", f"{'Rows':>4}{'frame, ms':>12}{'limit, ms':>12}{'times':>8}"]
    lines += [f"{f.rows:4}{f.ms:12.2f}{f.limit_ms:12.2f}{f.ms / f.limit_ms:8.1f}" for f in findings.frames]
    verdict = "Every part is right." if findings.ok else "A fast path is wrong. Please report this table."
    return "\n".join([*lines, "", verdict])


def as_json(findings: Findings) -> bytes:
    parts = [{"name": part.name, "db": part.db} for part in findings.parts]
    parts += [{"name": f"{DROPPED}: {reason}", "db": 0.0} for reason in findings.dropped]
    figures = {"ok": findings.ok, "parts": parts, "frames": findings.frames}
    return msgspec.json.format(msgspec.json.encode(figures)) + b"\n"

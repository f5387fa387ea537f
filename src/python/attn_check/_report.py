"""The JSON report as Python objects."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any, Literal

from ._library import ask


@dataclass(frozen=True)
class Finding:
    id: str
    code: str
    severity: Literal["error", "warning"]
    message: str
    tensor: str | None = None
    index: dict[str, int] | None = None
    cause: str | None = None
    call: int | None = None
    case_file: str | None = None
    script: str | None = None
    replay: str | None = None
    where: dict[str, Any] | None = None


class Report:
    """What a check found. `str()` gives it as the command prints it, and `data` is the whole JSON."""

    def __init__(self, text: str) -> None:
        self.data: dict[str, Any] = json.loads(text)
        self.verdict: Literal["pass", "fail", "inconclusive"] = self.data["verdict"]
        names = {member.name for member in dataclasses.fields(Finding)}
        self.findings = [
            Finding(**{name: finding[name] for name in names & finding.keys()})
            for finding in self.data["findings"]
        ]
        self.assumed: list[str] = self.data["assumed"]
        self.coverage: dict[str, Any] = self.data["coverage"]
        self.environment: dict[str, str] = self.data["environment"]

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def __bool__(self) -> bool:
        """So that `assert audit(...)` cannot pass in silence."""
        return self.passed

    def __str__(self) -> str:
        return ask("attn_check_render", json.dumps(self.data).encode()).strip()

    def __repr__(self) -> str:
        return f"<Report: {self.verdict}{''.join(f', {finding.code}' for finding in self.findings)}>"

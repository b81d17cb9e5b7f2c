"""What a check found."""

from dataclasses import dataclass, field


@dataclass
class Report:
    check: str
    subject: str
    cases: int = 0
    failures: list[str] = field(default_factory=list)
    detail: str = ""

    def expect(self, holds: object, failure: str) -> None:
        self.cases += 1
        if not holds:
            self.failures.append(failure)

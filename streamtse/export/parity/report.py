"""The result of a parity check, and its table."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from tabulate import tabulate

from streamtse.errors import ParityError
from streamtse.runtime.backends.base import Array

TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "int8": 5e-2}


def relative_error(found: Array, expected: Array) -> float:
    """Return |found - expected| / |expected|, with the L2 norm over all elements."""
    expected = expected.astype(np.float64)
    return float(np.linalg.norm(found - expected)) / max(float(np.linalg.norm(expected)), 1e-30)


class Row(NamedTuple):
    """One stage's errors, and the limit that they must keep to."""

    stage: str
    errors: list[float]  # before and after the context is full; a stage that runs once has only one
    limit: float

    @property
    def passed(self) -> bool:
        """Whether every error is within the limit."""
        return all(error <= self.limit for error in self.errors)  # NaN fails


@dataclass(frozen=True)
class Report:
    """The errors of every stage of one backend against PyTorch."""

    precision: str
    backend: str
    rows: list[Row]

    @property
    def passed(self) -> bool:
        """Whether every stage is within its limit."""
        return all(row.passed for row in self.rows)

    def text(self) -> str:
        """Return the report as a table."""
        table_rows = [
            [row.stage, *[*row.errors, None][:2], row.limit, "ok" if row.passed else "FAILED"]
            for row in self.rows
        ]
        headers = ["Relative error of", "Context filling", "Context full", "Limit", ""]
        table = tabulate(table_rows, headers, floatfmt=".1e", missingval="-")
        return f"Checked against PyTorch: {self.precision}, {self.backend}\n{table}"

    def require_pass(self) -> None:
        """Raise `ParityError` for the first stage that exceeds its limit."""
        for row in self.rows:
            if not row.passed:
                cure = "report this" if self.precision == "fp32" else "use --precision fp32"
                raise ParityError(
                    f"The {self.precision} graphs disagree with PyTorch: {row.stage} is off by "
                    f"{np.max(row.errors):.1e}, and the limit is {row.limit:.0e}. Please {cure}."
                )

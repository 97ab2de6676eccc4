"""Reads outcomes.csv: what each causal-LM family must do with each form of batch."""

import collections
import csv
from pathlib import Path

RECORDED_ON = (5, 27)
"""The release of transformers that the table is for. On any other, a family only has to be not silently wrong."""
MATCHES, REFUSED = "matches", "refused"
ABSENT = "absent"
"""The family has no such model."""
STOCK_FAILS = "stock fails"
"""transformers raises the same error with no patch, at loading or on the same batch."""


def recorded():
    """`{model type: {form: outcome}}`"""
    with Path(__file__).with_suffix(".csv").open(encoding="utf-8") as lines:
        return {row.pop("family"): row for row in csv.DictReader(lines)}


def counts():
    """The number of families, and `{form: {outcome: number of families}}`."""
    rows = list(recorded().values())
    return len(rows), {form: collections.Counter(row[form] for row in rows) for form in rows[0]}

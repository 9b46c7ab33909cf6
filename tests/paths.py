"""The folders that the tests read."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests/cases"
FIXTURES = ROOT / "tests/fixtures"
SHIPPED = ROOT / "data"

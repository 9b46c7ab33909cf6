"""The version of this release, and where its code is installed."""

from pathlib import Path

__version__ = "0.2.0"
PACKAGE_FOLDER = Path(__file__).resolve().parents[1]

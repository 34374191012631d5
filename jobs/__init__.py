"""Commands, and the planning, reading, working and storing behind them."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent  # Holds `conf`, `jobs`, `pipelines` and `prompt_utils`.

"""The bundled demo: a tiny diffusion pipeline that draws coloured shapes, and a few rows to run."""

from pathlib import Path

MODEL_DIR = Path(__file__).parent / "model"


def demo_data(modality: str) -> Path:
    """The JSONL file that a job of this modality reads when it is given no data."""
    return Path(__file__).parent / "data" / f"{modality}.jsonl"

"""Bounds far above real use, so that a broken input is refused instead of exhausting the machine."""

MAX_LINE_CHARS = 64_000_000  # A line may hold base64 pictures or embeddings.
MAX_RECORD_LINES = 10_000  # That one quoted row of a CSV may span.
MAX_PROMPT_CHARS = 4_000_000
MAX_WORKBOOK_CELL_BYTES = 4_000_000
MAX_YAML_CHARS = 4_000_000
MAX_JSON_DEPTH = 100
MAX_LIST_TOKENS = 100_000  # Of a list written as text in a cell. A quoted string counts as one.
MAX_BRACE_NAMES = 1_000_000
MAX_ROW_PICTURES = 10_000
MAX_IMAGE_BYTES = 256_000_000  # From a URL or a tar.
MAX_IMAGE_FILE_BYTES = 1_000_000_000
MAX_PIXELS = 120_000_000
MAX_SIDE = 16_384  # Of a size that a row asks for.
MAX_STEPS = 10_000
MAX_SEED = 2**63 - 1

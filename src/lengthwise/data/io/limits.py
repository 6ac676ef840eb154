"""Limits on a manifest, each far above real use, so that a wrong or hostile file fails quickly."""

MAX_LINE_BYTES = 16 * 2**20
MAX_JSON_DEPTH = 64
MAX_COLUMNS = 1024
# A file that is parsed whole, such as one JSON object; line-based formats have no such limit.
MAX_DOCUMENT_BYTES = 2 * 2**30

MAX_DECOMPRESSED_BYTES = 128 * 2**30
# Manifests shrink up to 50 times and synthetic ones 300 times; deflate's own limit is 1032.
MAX_EXPANSION = 500
EXPANSION_ALLOWANCE_BYTES = 16 * 2**20

MAX_FILES_IN_PATTERN = 1_000_000

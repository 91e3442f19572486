"""The kinds of data file, by the ends of their names."""

DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
JSON_LINES = (".jsonl", ".ndjson", ".json")
PLAIN_TEXT = (".txt", ".text", ".md")
TEXT = (*DELIMITERS, *JSON_LINES, *PLAIN_TEXT)
IMAGES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm", ".pnm")
TO_BE_EXPORTED = (".xlsx", ".xls", ".ods", ".numbers", ".parquet")

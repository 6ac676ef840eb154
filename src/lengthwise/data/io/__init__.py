"""Files, URLs, text and the cache folder. Nothing here knows of audio or corpora."""

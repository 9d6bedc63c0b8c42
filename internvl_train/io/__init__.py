"""Files, URLs, locks, atomic writes, the cache and progress lines. Nothing here knows what a sample is."""

"""Places and files: paths and URLs, atomic publishing, locks, hashes and format versions."""

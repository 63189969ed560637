"""Files on disks and in buckets: finding them, reading them, and keeping what was fetched."""

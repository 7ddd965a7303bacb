"""Files on a disk or in an object store, and their checksums."""

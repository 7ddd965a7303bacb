"""Readies the sources of a build with images: where their paths start, and what those hold."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import xxhash

from packprep.errors import RecordError, UsageError
from packprep.pipeline.inputs import listing
from packprep.pipeline.inputs.image_files import ImageFiles
from packprep.pipeline.inputs.source import Source
from packprep.pipeline.options import Options
from packprep.pipeline.progress.observer import Advance, Observer
from packprep.pipeline.readers import READERS
from packprep.pipeline.readers.base import Unreadable
from packprep.pipeline.readers.streams import HEAD_BYTES
from packprep.pipeline.shapes.example import Image
from packprep.pipeline.shapes.head import without_ignored
from packprep.pipeline.shapes.parse import Parser
from packprep.storage.paths import as_location, is_url
from packprep.storage.urls import split_query

# An image's file takes about as long as this much text.
_IMAGE_BYTES = 32 << 10
_REQUESTS = 32


def with_image_folders(sources: list[Source], options: Options) -> list[Source]:
    root = options.image_root and as_location(options.image_root)
    if root and not is_url(str(root)) and not root.is_dir():
        raise UsageError(f"--image-root {options.image_root}: no such folder. Check the path.")
    return [_ready(source, str(root) if root else None, options) for source in sources]


def with_image_checksums(
    sources: list[Source], options: Options, observer: Observer
) -> list[Source]:
    """A source's checksum then covers the files that it names, so a changed one is seen."""
    naming = [source for source in sources if source.shape and source.shape.image_folder]
    if not naming:
        return sources
    with observer.stage("Reading images", sum(s.bytes for s in naming), "bytes") as advance:
        sums = {source.number: _checksum(source, options, advance) for source in naming}
    return [replace(s, checksum=sums.get(s.number, s.checksum)) for s in sources]


def _ready(source: Source, root: str | None, options: Options) -> Source:
    if not (source.shape and source.may_hold_images):
        return source
    with closing(_images(source, options)) as batches:  # type: ignore[type-var]
        images, size = next(batches, ([], 0))
    paths = sum(isinstance(image, str) for image in images)
    # A table of images' bytes may be huge, and is not read through in search of a path.
    folder = None if images and not (paths or root) else listing.real(root or _folder_of(source))
    # The records after text-only ones may have an image each.
    effort = paths * _IMAGE_BYTES // max(min(size, HEAD_BYTES), 1) if images else 16
    shape = replace(source.shape, takes_images=True, image_folder=folder)
    return replace(source, shape=shape, effort=1 << effort.bit_length())


def _folder_of(source: Source) -> str:
    if is_url(source.path):
        return split_query(source.path)[0].rpartition("/")[0]
    is_file = source.location == listing.absolute(source.path)
    return os.path.dirname(source.location) if is_file else "."  # noqa: PTH120


def _checksum(source: Source, options: Options, advance: Advance) -> str:
    assert source.shape is not None
    files = ImageFiles(source.shape.image_folder, options.allow_outside_images)
    digest, done = xxhash.xxh3_128(source.checksum.encode()), 0
    named = False
    with ThreadPoolExecutor(_REQUESTS) as threads:
        for images, size in _images(source, options):
            paths = [image for image in images if isinstance(image, str)]
            # Threads hide a store's delays, but only slow down the opening of local files.
            for version in (threads.map if files.remote else map)(files.version, paths):
                digest.update(version.encode())
            advance(size - done)
            named, done = named or bool(paths), size
    return f"xxh3_128:{digest.hexdigest()}" if named else source.checksum


def _images(source: Source, options: Options) -> Iterator[tuple[list[Image], int]]:
    """Those of each run of records, and the bytes read so far."""
    assert source.shape is not None
    parser = Parser(source.shape)

    def of(record: Any) -> list[Image]:
        with suppress(RecordError):  # It is told with its line when the record is encoded.
            example = parser.parse(record)
            return [*example.images, *example.listed_images]
        return []

    for batch in READERS[source.format].read(source.span(), source.wanted, HEAD_BYTES):
        records = [value for value in batch.values if not isinstance(value, Unreadable)]
        yield [own for r in without_ignored(records, options) for own in of(r)], batch.bytes_read

"""Readies the sources of a build with images: where their paths start, and what lies there."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

import xxhash

from packprep.errors import RecordError, UsageError
from packprep.images.folder import ImageFolder
from packprep.images.placement import Image
from packprep.pipeline.inputs import hub
from packprep.pipeline.inputs.listing import absolute_path, real_path
from packprep.pipeline.inputs.source import Source
from packprep.pipeline.options import Options
from packprep.pipeline.progress import Advance, Observer
from packprep.pipeline.readers.base import HEAD_BYTES, Unreadable
from packprep.pipeline.readers.registry import READERS
from packprep.pipeline.records.detect import without_ignored
from packprep.pipeline.records.parse import RecordParser
from packprep.pipeline.records.shapes import Shape
from packprep.storage.checksum import as_checksum
from packprep.storage.paths import as_location, is_url, split_query

# An image's file takes about as long as this much text.
_TEXT_BYTES_PER_IMAGE = 32 << 10
# The first records may be text only, and each later one may still name an image.
_GUESSED_EFFORT = 16
_PARALLEL_REQUESTS = 32


def wants_images(sources: list[Source], options: Options) -> bool:
    """Tells whether the first records or the flags show that the build is one with images."""
    shapes = [source.shape for source in sources if source.shape and source.may_hold_images]
    flags = {
        "--image-root": options.image_root,
        "--allow-outside-images": options.allow_outside_images,
        "--processor-option": options.processor_options,
    }
    used_flags = [flag for flag, value in flags.items() if value]
    if used_flags and not shapes:
        raise UsageError(
            f"{used_flags[0]} would not be used: only chats, completions and pairs that are not "
            "yet tokenized can hold images. Leave it out."
        )
    return bool(used_flags) or any(shape.shows_images for shape in shapes)


def with_image_folders(sources: list[Source], options: Options) -> list[Source]:
    """Gives each source the folder of its images, and a guess at the work that they add."""
    root = None
    if options.image_root:
        location = as_location(options.image_root)
        root = str(location)
        if not is_url(root) and not location.is_dir():
            raise UsageError(f"--image-root {options.image_root}: no such folder. Check the path.")
    return [_with_image_folder(source, root, options) for source in sources]


def _with_image_folder(source: Source, root: str | None, options: Options) -> Source:
    if not (source.shape and source.may_hold_images):
        return source
    with closing(_images_by_batch(source, options)) as batches:  # type: ignore[type-var]
        first_images, bytes_read = next(batches, ([], 0))
    path_count = sum(isinstance(image, str) for image in first_images)
    # A table of images' bytes may be huge. With no folder, it is not read through for paths.
    holds_bytes = first_images and not path_count and not root
    folder = None if holds_bytes else real_path(root or _folder_of(source))
    effort = _GUESSED_EFFORT
    if first_images:
        effort = path_count * _TEXT_BYTES_PER_IMAGE // max(min(bytes_read, HEAD_BYTES), 1)
    shape = replace(source.shape, takes_images=True, image_folder=folder)
    next_power_of_two = 1 << effort.bit_length()
    return replace(source, shape=shape, effort=next_power_of_two)


def _folder_of(source: Source) -> str:
    if is_url(source.path):
        return split_query(source.path)[0].rpartition("/")[0]
    # A pipe or a Python object lies in no folder, so its paths start from the working directory.
    is_file = source.location == absolute_path(source.path)
    return os.path.dirname(source.location) if is_file else "."  # noqa: PTH120


def open_image_folder(shape: Shape, options: Options) -> ImageFolder:
    """Returns the folder that `with_image_folders` has put into this shape."""
    is_on_hub = hub.is_hub_file(f"{shape.image_folder}/any-file")
    download = hub.fetch if is_on_hub else None
    return ImageFolder(shape.image_folder, options.allow_outside_images, download)


def with_image_checksums(
    sources: list[Source], options: Options, observer: Observer
) -> list[Source]:
    """Makes each source's checksum cover the files that it names, so that a changed one is seen."""
    with_paths = [source for source in sources if source.shape and source.shape.image_folder]
    if not with_paths:
        return sources
    total_bytes = sum(source.bytes for source in with_paths)
    with observer.stage("Reading images", total_bytes, "bytes") as advance:
        checksums = {source.number: _checksum(source, options, advance) for source in with_paths}
    return [
        replace(source, checksum=checksums.get(source.number, source.checksum))
        for source in sources
    ]


def _checksum(source: Source, options: Options, advance: Advance) -> str:
    assert source.shape is not None
    folder = open_image_folder(source.shape, options)
    digest = xxhash.xxh3_128(source.checksum.encode())
    path_count = bytes_done = 0
    with ThreadPoolExecutor(_PARALLEL_REQUESTS) as threads:
        # Threads hide a store's delays, but they only slow down the opening of local files.
        map_paths = threads.map if folder.is_remote else map
        for images, bytes_read in _images_by_batch(source, options):
            paths = [image for image in images if isinstance(image, str)]
            for version in map_paths(folder.version, paths):
                digest.update(version.encode())
            path_count += len(paths)
            advance(bytes_read - bytes_done)
            bytes_done = bytes_read
    return as_checksum(digest) if path_count else source.checksum


def _images_by_batch(source: Source, options: Options) -> Iterator[tuple[list[Image], int]]:
    """Yields the images of each batch of records, with the bytes of the source read so far."""
    assert source.shape is not None
    parser = RecordParser(source.shape)
    for batch in READERS[source.format].read(source.span(), source.wanted, HEAD_BYTES):
        records = [value for value in batch.values if not isinstance(value, Unreadable)]
        images: list[Image] = []
        for record in without_ignored(records, options):
            # A bad record is reported later, with its line, when it is encoded.
            with suppress(RecordError):
                example = parser.parse(record)
                images += [*example.images, *example.listed_images]
        yield images, batch.bytes_read

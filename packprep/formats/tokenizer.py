"""The tokenizer that a dataset keeps, in a form that is small enough for every batch to carry."""

from dataclasses import dataclass
from typing import NamedTuple

from packprep.formats.manifest import TOKENIZER, Manifest
from packprep.storage.checksum import FileInfo, read_intact
from packprep.storage.paths import as_location


class Vocabulary(NamedTuple):
    ids: dict[str, int]
    # Control tokens, and any others that were added to the trained vocabulary
    added: frozenset[str]


@dataclass(frozen=True)
class StoredTokenizer:
    name: str
    vocab_hash: str
    vocab_size: int
    folder: str  # The dataset's path or URL
    checksum: str | None  # That of tokenizer.json, if the dataset has the file

    def read_vocabulary(self) -> Vocabulary | None:
        """None if the dataset's folder lacks the file."""
        from tokenizers import Tokenizer

        folder = as_location(self.folder)
        if self.checksum is None or not (folder / TOKENIZER).is_file():
            return None
        file = FileInfo(name=TOKENIZER, bytes=0, checksum=self.checksum)
        tokenizer = Tokenizer.from_buffer(read_intact(folder, file))
        added = frozenset(token.content for token in tokenizer.get_added_tokens_decoder().values())
        return Vocabulary(tokenizer.get_vocab(), added)


def stored_tokenizer(manifest: Manifest, folder: str) -> StoredTokenizer | None:
    """None for a dataset that was built from ids, without one."""
    info = manifest.tokenizer
    if info is None:
        return None
    file = manifest.file(TOKENIZER)
    checksum = None if file is None else file.checksum
    return StoredTokenizer(info.name, info.vocab_hash, info.vocab_size, folder, checksum)

"""The documents of a dataset that `exclude=` has turned into padding."""

from dataclasses import replace

import numpy as np

from packprep.formats.exclusion import Exclusion, find_exclusion
from packprep.formats.id_lookup import FoundIds
from packprep.formats.manifest import Manifest
from packprep.storage.paths import Location


class ExcludedDocuments:
    """What a row loses is read from its shard when a step first needs it, not for all at once."""

    def __init__(self, folder: Location, manifest: Manifest, found: FoundIds) -> None:
        self._folder, self._manifest, self._found = folder, manifest, found
        self.doc_ids = found.doc_ids
        self._unread_shards = set(found.shards)
        no_rows = np.zeros(0, np.int64)
        self._known = Exclusion(
            doc_ids=found.doc_ids, row_ids=no_rows, targets=no_rows, segments=no_rows
        )
        self.fingerprint = self._known.fingerprint

    def holds(self, doc_ids: np.ndarray) -> np.ndarray:
        return self._known.holds(doc_ids)

    def discount(self, counts: np.ndarray, row_ids: np.ndarray, shards: np.ndarray) -> None:
        """Takes the documents out of the counts of these rows, which lie in these shards."""
        if needed := self._unread_shards.intersection(shards.tolist()):
            found = self._found._replace(shards=sorted(needed))
            if more := find_exclusion(self._folder, self._manifest, found):
                self._known = _joined(self._known, more)
            self._unread_shards -= needed
        if len(self._known.row_ids):
            self._known.discount(counts, row_ids)


def _joined(first: Exclusion, second: Exclusion) -> Exclusion:
    order = np.argsort(np.append(first.row_ids, second.row_ids), kind="stable")
    return replace(
        first,
        row_ids=np.append(first.row_ids, second.row_ids)[order],
        targets=np.append(first.targets, second.targets)[order],
        segments=np.append(first.segments, second.segments)[order],
    )

"""Names the documents of a step, from the run's order and the datasets' tables."""

from typing import Any

from packprep.errors import UsageError
from packprep.formats.documents import read_documents, read_footer
from packprep.loader.mixed import Source
from packprep.order.run import Leg


def documents_of_step(source: Source, leg: Leg, step: int) -> list[dict[str, Any]]:
    """In the order of the step's rows. A document with several segments is named once."""
    present = {dataset.fingerprint: dataset for dataset in source.datasets}
    if not present.keys() >= set(leg.fingerprints):
        raise UsageError(
            f"At step {step:,} the mix had a dataset that it no longer has, so that step's "
            "documents cannot be named. Keep the dataset in the mix, with a weight of 0."
        )
    datasets = [present[fingerprint] for fingerprint in leg.fingerprints]
    if leg.fingerprints == [dataset.fingerprint for dataset in source.datasets]:
        datasets = source.datasets  # Copies of the same rows may differ in ids and exclusions.
    epoch, start = leg.place_of(step)
    stop = min(start + leg.step_rows, leg.blend.rows)
    rows: list[dict[tuple[int, int], dict[str, Any]]] = [{} for _ in range(start, stop)]
    for number, places, row_ids in leg.row_ids(datasets, epoch, start, stop):
        dataset = datasets[number]
        doc_ids = dataset.row_documents(row_ids.tolist())
        footer = read_footer(dataset.path, dataset.manifest)
        table = read_documents(dataset.path, (doc for own in doc_ids for doc in own), footer)
        source_id = (*leg.blend.paths[number], 0)[0]
        for place, own in zip(places.tolist(), doc_ids, strict=True):
            for doc in own:
                named = {name: table[doc][name] for name in ("doc_id", "id", "source", "line")}
                rows[place][number, doc] = {"source_id": source_id} | named
    return list({key: document for row in rows for key, document in row.items()}.values())

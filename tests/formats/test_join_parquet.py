import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from packprep.formats.join_parquet import join_parquet


def test_joined_files_read_as_their_tables_end_to_end(tmp_path):
    rng, tables, files = np.random.default_rng(0), [], []
    for rows in (1, 30_000, 17, 400):
        numbers = rng.integers(2**60, size=rows)
        words = [None if n % 5 == 0 else f"word {n % 7}" for n in numbers]
        columns = {"n": numbers, "word": pa.array(words, pa.string()), "l": [[n] for n in numbers]}
        tables.append(pa.table(columns))
        options = {"use_dictionary": ["word"], "write_page_index": False}
        pq.write_table(tables[-1], file := io.BytesIO(), rows // 20 + 1, **options)
        files.append(file.getvalue())
    join_parquet(files, tmp_path / "all")
    assert pq.read_table(tmp_path / "all").equals(pa.concat_tables(tables))

    join_parquet(files[1:2], tmp_path / "one")
    assert (tmp_path / "one").read_bytes() == files[1]

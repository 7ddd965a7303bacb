"""What packprep is measured against, each with its best ordinary settings.

Usage: peers.py NAME CORPUS OUT TOKENIZER_JSON EOS SEQ_LEN CORES TEMPLATE
"""

import os
import sys
from itertools import groupby
from multiprocessing import get_context
from pathlib import Path


def datatrove(files, out, tokenizer, eos, seq_len, cores, template):
    """Its tokenizer step alone, without shuffling: it neither packs nor merges."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    # Its default of 10,000 documents a batch takes over 19 GB on source code.
    settings = {"eos_token": eos, "shuffle_documents": False, "batch_size": 1000}
    steps = [
        JsonlReader(str(files[0].parent)),
        DocumentTokenizer(f"{out}/tokens", tokenizer, **settings),
    ]
    # A task for each core is faster than one task whose tokenizer uses them all.
    os.environ["RAYON_NUM_THREADS"] = "1"
    LocalPipelineExecutor(steps, tasks=cores, workers=cores, logging_dir=f"{out}/logs").run()


def trl(files, out, tokenizer, eos, seq_len, cores, template, patched=False):
    import datasets
    import msgspec
    from transformers import PreTrainedTokenizerFast
    from trl import pack_dataset

    tokenizer = PreTrainedTokenizerFast(tokenizer_file=tokenizer, eos_token=eos)
    if patched:  # The patch takes effect only in `from_pretrained`.
        tokenizer.save_pretrained(f"{out}/tokenizer")
        tokenizer = PreTrainedTokenizerFast.from_pretrained(f"{out}/tokenizer")
        assert "fastokens" in type(tokenizer.backend_tokenizer).__module__, (
            "the patch had no effect"
        )
    # Arrow's JSON reader fails on very long lines, so they are parsed in `map`.
    data = datasets.Dataset.from_text(list(map(str, files)), cache_dir=out)

    def text(batch):
        texts = [msgspec.json.decode(line)["text"] + eos for line in batch["text"]]
        return {"input_ids": tokenizer(texts)["input_ids"]}

    def chat(batch):
        records = list(map(msgspec.json.decode, batch["text"]))
        names = ["input_ids"] if patched else ["input_ids", "assistant_masks"]
        columns = {name: [] for name in names}
        # One call takes one list of tools.
        for tools, group in groupby(records, key=lambda record: record.get("tools")):
            encoded = tokenizer.apply_chat_template(
                [record["messages"] for record in group],
                tools=tools,
                chat_template=template,
                return_assistant_tokens_mask=not patched,
            )
            for name in names:
                columns[name] += encoded[name]
        return columns

    template = template and Path(template).read_text()
    columns = data.column_names
    data = data.map(
        chat if template else text, batched=True, num_proc=cores, remove_columns=columns
    )
    strategy = "bfd" if template else "bfd_split"
    pack_dataset(data, seq_len, strategy, map_kwargs={"num_proc": cores})


def trl_fastokens(*arguments):
    """fastokens gives no offsets, so transformers can find no masks for chats."""
    import fastokens

    os.environ.update(RAYON_NUM_THREADS="1", FASTOKENS_BPE_THREADS="1")
    fastokens.patch_transformers()
    trl(*arguments, patched=True)


def gigatoken(files, out, tokenizer, eos, seq_len, cores, template):
    """It reads the files itself. The ids are saved end to end, with no EOS and unpacked."""
    os.environ["RAYON_NUM_THREADS"] = str(cores)
    import awkward
    import gigatoken
    import numpy as np

    engine = gigatoken.Tokenizer(tokenizer)
    dtype = np.uint16 if engine.vocab_size <= 1 << 16 else np.uint32
    # It keeps all that one call encodes in memory, so each gets about 250 MB.
    for start in range(0, len(files), 32):
        ids = engine.encode_files(gigatoken.JsonlFileSource(files[start : start + 32]))
        np.save(f"{out}/ids-{start}", awkward.to_numpy(awkward.flatten(ids)).astype(dtype))
        np.save(f"{out}/lengths-{start}", awkward.to_numpy(awkward.num(ids)))


def _tokenizers_share(engine, files, out):
    import msgspec
    import numpy as np

    decode = msgspec.json.Decoder().decode
    dtype = np.uint16 if engine.get_vocab_size() <= 1 << 16 else np.uint32
    for path in files:
        texts = [decode(line)["text"] for line in path.read_bytes().splitlines()]
        encodings = engine.encode_batch(texts, add_special_tokens=False)
        ids = [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
        np.save(f"{out}/ids-{path.stem}", np.concatenate(ids, dtype=dtype, casting="unsafe"))
        np.save(f"{out}/lengths-{path.stem}", list(map(len, ids)))


def tokenizers_1(files, out, tokenizer, eos, seq_len, cores, template):
    """The ids are saved as gigatoken's are. It is compiled once, before a fork for each core."""
    import tokenizers

    tokenizers.set_max_threads(1)
    engine = tokenizers.Tokenizer.from_file(tokenizer).compile()
    shares = [(engine, files[core::cores], out) for core in range(cores)]
    workers = [get_context("fork").Process(target=_tokenizers_share, args=args) for args in shares]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))


def _bare_share(files, tokenizer, share, shares):
    import fastokens
    import msgspec

    engine, decode = fastokens.Tokenizer.from_file(tokenizer), msgspec.json.Decoder().decode
    number = 0
    for path in files:
        with path.open("rb") as file:
            while lines := file.readlines(2 << 20):
                number += 1
                if number % shares == share:
                    engine.encode_batch_flat([decode(line)["text"] for line in lines])


def bare(files, out, tokenizer, eos, seq_len, cores, template):
    """Only reads and calls fastokens: it checks, packs and writes nothing."""
    os.environ.update(RAYON_NUM_THREADS="1", FASTOKENS_BPE_THREADS="1")
    with get_context("fork").Pool(cores) as pool:
        pool.starmap(_bare_share, [(files, tokenizer, share, cores) for share in range(cores)])


PEERS = {
    "datatrove": datatrove,
    "trl": trl,
    "trl-fastokens": trl_fastokens,
    "gigatoken": gigatoken,
    "tokenizers": tokenizers_1,
    "bare": bare,
}

if __name__ == "__main__":
    name, corpus, out, tokenizer, eos, seq_len, cores, template = sys.argv[1:]
    files = sorted(Path(corpus).glob("*.jsonl"))
    PEERS[name](files, out, tokenizer, eos, int(seq_len), int(cores), template)

"""Turns text into token ids, quickly, and always into the ids that the tokenizers library gives.

That library is the reference. A tokenizer of a known family gets a faster engine, and a sample of
every batch is still compared with the reference. Start with `encoder`.

    spec           finds a tokenizer's files, and merges them into one description
    encoder        what the rest of the pipeline calls: encodes texts, and adds BOS and EOS
    families       says which fast engine can serve a tokenizer, and where its text can be cut
    piece_cache    the engine that encodes each distinct piece of text only once
    piece_bpe      how that engine encodes the new pieces of a SentencePiece BPE
    subwords       the searches of Unigram and WordPiece, with which that engine encodes new pieces
    engines        the engine for byte-level BPE, and the check of any engine against the reference
    reference      the tokenizers library
    pruned         that library with only a small input's part of the vocabulary, to load sooner
    cache          keeps on disk what is slow to work out from a tokenizer's files
    definition     reads the content of a tokenizer.json
    tokens         the plain types that hold the results
"""

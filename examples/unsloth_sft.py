"""Fine-tunes with Unsloth, on exported rows. packprep need not be installed beside it.

packprep export out -o rows --to rows
python examples/unsloth_sft.py rows HuggingFaceTB/SmolLM2-135M-Instruct runs/unsloth
"""

import argparse
import json

from unsloth import FastLanguageModel  # It patches the others, so it comes first.

# isort: split
import datasets
import trl

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("rows")
parser.add_argument("model")
parser.add_argument("output")
parser.add_argument("--seq-len", type=int, default=4096, help="that of the rows, or more")
parser.add_argument("--config", type=json.loads, default={}, help="more of SFTConfig, as JSON")
args = parser.parse_args()

model, tokenizer = FastLanguageModel.from_pretrained(
    args.model, max_seq_length=args.seq_len, load_in_4bit=False, full_finetuning=True
)
config = trl.SFTConfig(
    args.output,
    dataset_kwargs={"skip_prepare_dataset": True},
    padding_free=True,  # Without this, or with a collator of your own, documents see each other.
    max_length=None,
    **args.config,
)
rows = datasets.load_dataset("parquet", data_dir=args.rows, split="train")
trl.SFTTrainer(model, args=config, train_dataset=rows, processing_class=tokenizer).train()

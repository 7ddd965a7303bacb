"""Fine-tunes with TRL's SFTTrainer. Its DPO, KTO and reward trainers are used in the same way.

python examples/trl_sft.py chats.jsonl HuggingFaceTB/SmolLM2-135M-Instruct runs/sft

The data is a JSON file in one of TRL's formats, or the folder of a built dataset.
"""

import argparse
from pathlib import Path

import datasets
import torch

import packprep
from packprep.trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("data")
parser.add_argument("model")
parser.add_argument("output")
args = parser.parse_args()

if Path(args.data).is_file():
    dataset = datasets.Dataset.from_json(args.data)
else:
    dataset = packprep.PackedArrowDataset(args.data, shared_prefixes=True)
config = SFTConfig(
    args.output, max_length=None, per_device_train_batch_size=2, bf16=torch.cuda.is_available()
)
trainer = SFTTrainer(args.model, config, train_dataset=dataset)
print(f"loss {trainer.train().training_loss:.6f}")
trainer.save_model()

"""Fine-tunes with TRL's SFTTrainer. Its DPO, KTO and reward trainers are used in the same way.

python examples/trl_sft.py out HuggingFaceTB/SmolLM2-135M-Instruct runs/sft
"""

import argparse

import torch
from trl import SFTConfig

import packprep
from packprep.trl import SFTTrainer

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("dataset")
parser.add_argument("model")
parser.add_argument("output")
args = parser.parse_args()

config = SFTConfig(
    args.output, max_length=None, per_device_train_batch_size=2, bf16=torch.cuda.is_available()
)
dataset = packprep.PackedArrowDataset(args.dataset, shared_prefixes=True)
trainer = SFTTrainer(args.model, config, train_dataset=dataset)
print(f"loss {trainer.train().training_loss:.6f}")
trainer.save_model()

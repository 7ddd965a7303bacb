"""Fine-tunes with TRL's SFTTrainer.

python examples/trl_sft.py out HuggingFaceTB/SmolLM2-135M-Instruct runs/sft
"""

import argparse

import torch
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

import packprep

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("dataset")
parser.add_argument("model")
parser.add_argument("output")
args = parser.parse_args()

model = packprep.prepare(AutoModelForCausalLM.from_pretrained(args.model, dtype="float32"))
config = SFTConfig(
    args.output,
    dataset_kwargs={"skip_prepare_dataset": True},
    padding_free=True,
    max_length=None,
    per_device_train_batch_size=2,
    bf16=torch.cuda.is_available(),
)
dataset = packprep.PackedArrowDataset(args.dataset).to_hf_dataset()
trainer = SFTTrainer(model, config, train_dataset=dataset)
print(f"loss {trainer.train().training_loss:.6f}")
trainer.save_model()

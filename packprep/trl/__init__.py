"""TRL's trainers, for packed datasets. Change the import, and the dataset.

    from packprep.trl import DPOTrainer

    DPOTrainer(model, args=trl.DPOConfig(...), train_dataset=packprep.PackedArrowDataset("pairs"))

Batch sizes count rows. A step equals that of TRL's trainer on one padded batch of the same records.
"""

try:
    from trl.trainer.utils import add_fused_lm_head as _  # noqa: F401
except ImportError as error:
    raise ImportError("packprep.trl needs TRL 1.20. Run: pip install 'trl>=1.20'") from error

from packprep.trl.dpo import DPOTrainer
from packprep.trl.kto import KTOTrainer
from packprep.trl.reward import RewardTrainer
from packprep.trl.sft import SFTTrainer

__all__ = ["DPOTrainer", "KTOTrainer", "RewardTrainer", "SFTTrainer"]

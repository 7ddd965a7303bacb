"""TRL's trainers, for packed datasets. Change the import, and the dataset.

    from packprep.trl import DPOTrainer

    DPOTrainer(model, args=trl.DPOConfig(...), train_dataset=packprep.PackedArrowDataset("pairs"))

Batch sizes count rows. A step equals that of TRL's trainer on one padded batch of the same records.
"""

from packprep.trl.versions import require_versions

require_versions()

from packprep.trl.dpo import DPOTrainer  # noqa: E402
from packprep.trl.kto import KTOTrainer  # noqa: E402
from packprep.trl.reward import RewardTrainer  # noqa: E402
from packprep.trl.sft import SFTTrainer  # noqa: E402

__all__ = ["DPOTrainer", "KTOTrainer", "RewardTrainer", "SFTTrainer"]

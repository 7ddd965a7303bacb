"""What other libraries' trainers need to take a packed dataset. Start at transformers.py.

    transformers.py           the collator for `Trainer`, and what all trainers built on it share
    evaluation.py             makes Trainer's evaluation loss the mean over all targets
    resuming.py               the check that a checkpoint resumes at the right rows
    settings.py               the one table of settings that a packed trainer cannot honour
    serving.py                puts the dataset's template and EOS into what a trainer saves
    steps.py                  packs each optimizer step's samples into as few passes as fit
    collated.py               a trainer's padded batches, to samples and back
    plugins.py                `pack_steps`, and the mixins that it and the plugins add to a trainer
    axolotl.py, ms_swift.py   the plugins for those trainers
    built.py                  the built datasets that a plugin's settings list

TRL's trainers are in `packprep.trl`, which builds on this package.
"""

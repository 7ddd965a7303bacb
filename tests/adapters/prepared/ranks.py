"""What each rank of test_lifecycle.py runs. It returns gradients, and judges none."""

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import packprep
from tests.adapters.prepared.comparing import gradients_of, rows_of
from tests.adapters.prepared.test_weights import ROWS as WEIGHTED
from tests.check.architectures import DELTA_NET, build
from tests.handmade import batch_of
from tests.parallel.processes import on_ranks

# A batch for each rank, with different numbers of lengths.
ROWS = [rows_of((11, 2, 19, 5)), rows_of((7, 7))]
SHARED = ["gpt_oss", "llama4_text"]


def one_rank(folder):
    rank = distributed.get_rank()
    inputs = packprep.PackedArrowDataset(folder / str(rank))[0].for_transformers()
    ddp = DistributedDataParallel(packprep.prepare(build(DELTA_NET)))
    results = {"hybrid": {"ddp": gradients_of(ddp, ddp(**inputs).loss)}}

    model, mesh = packprep.prepare(build(DELTA_NET)).train(), init_device_mesh("cpu", (2,))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    # A unit inside the recurrent layer is gathered in every call of it, as PEFT's adapters are.
    for unit in (model.model.layers[0].linear_attn.out_proj, *model.model.layers, model):
        fully_shard(unit, mesh=mesh)
    model(**inputs).loss.backward()
    whole = [parameter.grad.full_tensor().flatten() for parameter in model.parameters()]
    results["hybrid"]["fsdp"] = torch.cat(whole)

    part = packprep.PackedArrowDataset(folder / "0")[0].shard(rank, 2)
    for model_type in SHARED:
        model = packprep.prepare(build(model_type))
        mean = model(**part.for_transformers(model.config)).loss
        results[model_type] = gradients_of(model, mean * part.num_targets / part.batch.num_targets)
        distributed.all_reduce(results[model_type])

    part = batch_of(WEIGHTED).shard(rank, 2)
    ddp = DistributedDataParallel(packprep.prepare(build("llama")))
    mean = ddp(**part.for_transformers()).loss
    results["weights"] = gradients_of(ddp, mean * part.num_targets * part.loss_scale)
    return results


def launch(folder):
    for model_type in ("llama", DELTA_NET, *SHARED):  # For the ranks to inherit the imports.
        build(model_type)
    return on_ranks(2, one_rank, folder)

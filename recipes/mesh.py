"""A loop of your own with FSDP2, tensor parallelism, checkpoints and a loss for each source.

    torchrun --nproc-per-node 4 recipes/mesh.py --tensor-parallel 2 --checkpoint saved

The losses are the same on any mesh, and a run that is stopped goes on from its checkpoint on any.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from samples import functions, train_tokenizer, write_shards
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

from pipeline import Loader, Pipeline, gather
from stages import (
    Batch,
    Collate,
    GlobalBatch,
    Holdout,
    Mix,
    Pack,
    ReadParquet,
    Repeat,
    Shuffle,
    SplitByNode,
    Take,
    Tokenize,
)

LENGTH, SIZE, MICRO, SAVE_EVERY = 64, 16, 4, 10
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def recipes(
    folder: Path, mesh: DeviceMesh, steps: int
) -> tuple[Pipeline, dict[str, Pipeline], int]:
    """The training recipe, one for validation for each source, and the vocabulary's size."""
    found = list(functions("c*.py"))
    tokenizer = train_tokenizer(each["source"] for each in found)
    split, collate = SplitByNode(group=mesh["data"]), Collate(LENGTH, shift_labels=True)
    training, validation = {}, {}
    for name in ("source", "docstring"):
        rows = ReadParquet(write_shards([{"text": each[name]} for each in found], folder / name))
        kept, held = (
            rows | Holdout(0.1, "text", side) | Tokenize(tokenizer, add_eos=True)
            for side in ("train", "test")
        )
        training[name] = kept | Shuffle() | split | Repeat() | Pack(LENGTH)
        validation[name] = held | split | Batch(MICRO) | collate
    mix = Mix(training, {"source": 3, "docstring": 1}, until="never")
    updates = mix | GlobalBatch(SIZE, MICRO, virtual_ranks=4) | collate | Take(steps)
    return updates, validation, tokenizer.get_vocab_size()


def parallel_model(vocabulary: int, mesh: DeviceMesh) -> LlamaForCausalLM:
    """A small Llama. Each layer is cut across the tensor ranks, and sharded over the data ranks."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, num_hidden_layers=2, **sizes))
    by_columns = [f"self_attn.{x}_proj" for x in "qkv"] + ["mlp.gate_proj", "mlp.up_proj"]
    plan = {name: ColwiseParallel() for name in by_columns}
    plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    for layer in model.to(DEVICE).model.layers:
        parallelize_module(layer, mesh["tensor"], plan)
        fully_shard(layer, mesh=mesh["data"])
    return fully_shard(model, mesh=mesh["data"])


def losses_of_rows(model: LlamaForCausalLM, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """Each row's loss, summed over its tokens. That of filler is 0."""
    logits = model(**{name: batch[name] for name in batch if "labels" not in name}).logits
    targets = batch["shift_labels"]
    return torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none").sum(1)


@torch.no_grad()
def validation_loss(model: LlamaForCausalLM, recipe: Pipeline) -> float:
    """The mean over all tokens. `gather` gives each row once, whatever the tensor ranks."""
    total = count = 0
    for batch in Loader(recipe, device=DEVICE):
        own = losses_of_rows(model, batch), (batch["shift_labels"] != -100).sum(1)
        losses, tokens = gather(batch, own)
        total, count = total + losses.sum().item(), count + tokens.sum().item()
    return total / count


def train(model: LlamaForCausalLM, loader: Loader, mesh: DeviceMesh, saved: Path | None) -> None:
    """Take the steps that are left after a checkpoint, if there is one."""
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, foreach=False)

    def state() -> dict[str, object]:
        weights, moments = get_state_dict(model, optimizer)
        return {"weights": weights, "moments": moments, "loader": loader}

    last = max(saved.glob("*/.metadata"), default=None) if saved else None  # which is written last
    # This also makes the optimizer's state, so a new run and a resumed one begin alike.
    loaded = state()
    if last:
        dcp.load(loaded, checkpoint_id=last.parent)
        weights, moments = loaded["weights"], loaded["moments"]
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    for step, update in enumerate(loader if not loader.epoch else (), loader.step + 1):
        mean = torch.zeros((), device=DEVICE)
        for batch in update:
            loss = losses_of_rows(model, batch).sum()
            (loss * update.loss_weight).backward()
            mean += loss.detach() / update.targets
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(mean, group=mesh["data"].get_group())
        report(f"Step {step}: {mean:.4f}")
        if saved and step % SAVE_EVERY == 0:
            dcp.save(state(), checkpoint_id=saved / f"{step:09}")


def report(line: str) -> None:
    """Print on one rank."""
    if not dist.get_rank():
        print(line, flush=True)


def main() -> None:
    """Train on samples from the standard library."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensor-parallel", type=int, default=1, help="ranks that share a batch")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--checkpoint", type=Path, help="a folder to save to, and to resume from")
    args = parser.parse_args()
    dist.init_process_group()
    shape = dist.get_world_size() // args.tensor_parallel, args.tensor_parallel
    mesh = init_device_mesh(DEVICE, shape, mesh_dim_names=("data", "tensor"))
    with tempfile.TemporaryDirectory() as folder:
        training, validation, vocabulary = recipes(Path(folder), mesh, args.steps)
        model = parallel_model(vocabulary, mesh)
        train(model, Loader(training, device=DEVICE), mesh, args.checkpoint)
        for name, recipe in validation.items():
            report(f"Validation on {name}: {validation_loss(model, recipe):.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

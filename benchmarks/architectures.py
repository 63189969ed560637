"""Which causal models of transformers the bridges accept for packed documents, and how rightly.

Each is built small, with random weights. The oracle is the model on longer documents, each alone.
Arguments choose some of the model types.
"""

import collections
import contextlib
import copy
import sys
from unittest import mock

import torch
import transformers
from accelerate.utils import convert_outputs_to_fp32
from tqdm import tqdm
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pipeline import Loader
from pipeline.bridges.documents import documents_apart
from stages import Batch, Collate, FromIterable, Pack

DOCUMENTS = [[3 + (n * k) % 50 for k in range(length)] for n, length in ((3, 21), (7, 14), (11, 5))]
SIZES = {
    64: "vocab_size hidden_size",
    32: "intermediate_size moe_intermediate_size ffn_dim",
    16: "head_dim",
    4: "num_attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers num_experts_per_tok",
    1: "n_group topk_group",
    0: "pad_token_id",
}
MOST_PARAMETERS = 30_000_000


def built_small(kind):
    """A model with random weights that runs on one document, or else None."""
    with contextlib.suppress(Exception):
        usual = transformers.AutoConfig.for_model(kind)
        sizes = {
            n: size for size, names in SIZES.items() for n in names.split() if hasattr(usual, n)
        }
        for left_out in ((), ("head_dim",)):
            with contextlib.suppress(Exception):
                chosen = {name: size for name, size in sizes.items() if name not in left_out}
                config = transformers.AutoConfig.for_model(kind, **chosen, is_decoder=True)
                with torch.device("meta"):
                    count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
                if count <= MOST_PARAMETERS:
                    torch.manual_seed(0)
                    model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
                    model(input_ids=torch.tensor(DOCUMENTS[:1]), use_cache=False)
                    return model
    return None


def verdict(model, precision):
    """What the bridge does with a model in some precision, and whether it is right in float32."""
    rows = FromIterable(lambda: [{"input_ids": ids} for ids in DOCUMENTS])
    loader = Loader(rows | Pack(40) | Batch(1) | Collate())
    (batch,) = loader
    alone = torch.cat([model(torch.tensor([ids]), use_cache=False).logits[0] for ids in DOCUMENTS])

    def is_right():
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return (model(**batch).logits[0] - alone).norm() < 1e-4 * alone.norm()
        return False

    with in_precision(model, precision), documents_apart([model], loader):
        try:
            model(**batch)
        except Exception as error:
            refusal = "untried" if "cannot check" in str(error) else "refused"
        else:
            refusal = None
    if refusal:
        return f"{refusal.upper()}, though right" if is_right() else f"{refusal}, and wrong"
    with documents_apart([model], loader):
        return "accepted, and right" if is_right() else "accepted, and WRONG"


def in_precision(model, precision):
    """A block in which autocast and a cast to float32 are within `forward`, as under accelerate."""
    autocast = torch.autocast("cpu", precision, enabled=precision != torch.float32)
    return mock.patch.object(model, "forward", convert_outputs_to_fp32(autocast(model.forward)))


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    found = collections.defaultdict(list)
    with torch.no_grad():
        for kind in tqdm(sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
            model = built_small(kind)
            for precision in (torch.float32, torch.bfloat16, torch.float16):
                result = verdict(copy.deepcopy(model), precision) if model else "not built small"
                found[f"{precision}, {result}"].append(kind)
    for result, kinds in sorted(found.items()):
        print(f"{result}: {len(kinds)} ({', '.join(kinds)})")

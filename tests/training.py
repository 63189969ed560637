import torch

from stages import Batch, Collate, Filter, ReadParquet, Shuffle, SplitByNode

COLUMNS = {
    "input_ids": lambda n: [4 + (n + k) % 8 for k in range(2 + n % 4)],
    "label": lambda n: n % 2,
}


def uneven(data, size=2):
    """A rank ends in batches of filler alone, and the length differs from one epoch to the next."""
    rows = ReadParquet(data) | Shuffle(seed=2) | SplitByNode() | Filter(lambda row: row["id"] % 3)
    return (
        rows
        | Batch(size, "pad")
        | Collate(pad_id=0, columns=["input_ids", "attention_mask", "label", "id"])
    )


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.seen = torch.nn.Embedding(16, 2), []

    def forward(self, input_ids, attention_mask, labels=None, id=None):
        if self.training and id is not None:
            self.seen += id[labels != -100].tolist()
        logits = (self.embed(input_ids) * attention_mask[..., None]).sum(1)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}

    def loss(self, batch):
        return self(batch["input_ids"], batch["attention_mask"], batch["label"], batch["id"])[
            "loss"
        ]

    def weights(self):
        assert self.embed.weight.isfinite().all()
        return self.embed.weight.tolist()

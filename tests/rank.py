"""One rank of a job started by the `torchrun` fixture."""

import importlib
import json
import os
import sys
from pathlib import Path

if __name__ == "__main__":
    module, function, folder, *arguments = sys.argv[1:]
    result = getattr(importlib.import_module(module), function)(Path(folder), *arguments)
    Path(folder, f"result-{os.environ['RANK']}.json").write_text(json.dumps(result))
    dist = sys.modules["torch.distributed"]
    barrier = dist.barrier(async_op=True)  # kept, or torch 2.6 can hang as it frees the group
    barrier.wait()
    dist.destroy_process_group()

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
    sys.modules["torch.distributed"].barrier()
    sys.modules["torch.distributed"].destroy_process_group()

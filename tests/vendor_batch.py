"""Run in the SDK's Python: load each folder with the vendor's loader, and save what it made of it beside the folder."""

import json
import sys
from pathlib import Path

import rbln_load
from safetensors.torch import load_file, save_file

for folder in sorted(Path(sys.argv[1]).glob("*/")):
    loaded = rbln_load.load(folder, json.loads((folder / "rbln_quant.json").read_text())["quantization"])
    ids = load_file(Path(sys.argv[2]) / f"{folder.name}.safetensors")["input_ids"]
    save_file(rbln_load.effective_tensors(loaded) | {"logits": rbln_load.logits(loaded, ids)}, f"{folder}.tensors")
    Path(f"{folder}.json").write_text(json.dumps({"unexpected": loaded.unexpected, "unloaded": loaded.unloaded}))

"""Random checkpoints with the shapes of large mixtures of experts, written a layer at a time.

mixtures.py FOLDER NAME LAYERS
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from rbln_quant.families import Architecture
from rbln_quant.formats.header import lay_out

QWEN3 = {"model_type": "qwen3_moe", "head_dim": 128, "num_key_value_heads": 4, "vocab_size": 8192}
BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
CONFIGS = {
    "Qwen3-235B": QWEN3 | BLOCK_FP8 | {"hidden_size": 4096, "num_attention_heads": 64, "moe_intermediate_size": 1536},
    "Qwen3-30B": QWEN3 | {"hidden_size": 2048, "num_attention_heads": 32, "moe_intermediate_size": 768},
    "DeepSeek-V3": BLOCK_FP8 | {"model_type": "deepseek_v3"},  # only its headers are written
}


def _layer(architecture, index, in_fp8):
    block, prefix = architecture.blocks[index], f"model.layers.{index}"
    tensors = {f"{prefix}.{name}": ("BF16", shape) for name, shape in block.vectors.items()}
    for name, linear in block.linears.items():
        has_codes = in_fp8 and not linear.in_float
        tensors[f"{prefix}.{name}.weight"] = ("F8_E4M3" if has_codes else "BF16", linear.shape)
        if has_codes:
            tensors[f"{prefix}.{name}.weight_scale_inv"] = ("F32", tuple(-(-size // 128) for size in linear.shape))
    return tensors


def _values(dtype, shape, normal):
    """Each matrix is another stretch of one long random vector, since drawing billions of values takes minutes."""
    if len(shape) == 1 or dtype == "F32":
        return torch.ones(shape).bfloat16() if len(shape) == 1 else 2e-4 + 2e-5 * torch.rand(shape)
    start, count = int(torch.randint(1 << 22, ())), shape[0] * shape[1]
    return normal[dtype][start : start + count].view(shape).clone()


def write(folder, name, layers):
    folder.mkdir(parents=True)
    config = CONFIGS[name] | {"num_hidden_layers": layers}
    architecture, places = Architecture(config), {}
    table = ("BF16", (architecture.vocabulary, architecture.hidden))
    shards = [_layer(architecture, index, "quantization_config" in config) for index in range(layers)]
    shards.append({"model.embed_tokens.weight": table, "lm_head.weight": table})
    shards[-1]["model.norm.weight"] = ("BF16", (architecture.hidden,))
    values = torch.randn(40_000_000, generator=torch.manual_seed(0))
    normal = {"BF16": (0.02 * values).bfloat16(), "F8_E4M3": (100 * values).clamp(-448, 448).to(torch.float8_e4m3fn)}
    for number, tensors in enumerate(shards):
        path = folder / f"model-{number}.safetensors"
        places |= dict.fromkeys(tensors, path.name)
        if name == "DeepSeek-V3":
            header, laid_out = lay_out(path.name, tensors)
            with path.open("wb") as file:
                file.write(header)
                file.truncate(len(header) + sum(tensor.size for tensor in laid_out.values()))
        else:
            save_file({key: _values(*kind, normal) for key, kind in tensors.items()}, path)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config | {"architectures": [architecture.class_name]}))


if __name__ == "__main__":
    write(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))

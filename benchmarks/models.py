"""Random checkpoints with Llama-3-8B's layer shapes, written a layer at a time."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

HIDDEN, INNER, VOCABULARY = 4096, 14336, 32000
SHAPES = {
    **{f"self_attn.{x}_proj": (rows, HIDDEN) for x, rows in zip("qkvo", (HIDDEN, 1024, 1024, HIDDEN), strict=True)},
    **{"mlp.gate_proj": (INNER, HIDDEN), "mlp.up_proj": (INNER, HIDDEN), "mlp.down_proj": (HIDDEN, INNER)},
}
SETTINGS = {
    "bf16": None,
    "block-fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "tensor-fp8": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
}


def stored(kind, rows, columns):
    if kind == "gptq":
        return {
            "qweight": torch.randint(-(2**31), 2**31, (columns // 8, rows), dtype=torch.int32),
            "qzeros": torch.full((columns // 128, rows // 8), 0x77777777, dtype=torch.int32),
            "scales": (0.004 + 0.002 * torch.rand(columns // 128, rows)).half(),
            "g_idx": torch.arange(columns, dtype=torch.int32) // 128,
        }
    values = torch.randn(rows, columns)
    if kind == "bf16":
        return {"weight": (0.02 * values).bfloat16()}
    scale = {"weight_scale_inv": 2e-4 + 1e-4 * torch.rand(rows // 128, columns // 128)}
    scale = scale if kind == "block-fp8" else {"weight_scale": torch.tensor(2e-4)}
    return {"weight": (70 * values).clamp(-448, 448).to(torch.float8_e4m3fn), **scale}


def write_model(folder, kind, layers):
    """Every layer has the same values, which makes no difference to speed."""
    torch.manual_seed(0)
    folder.mkdir(parents=True)
    layer = {f"{name}.{key}": x for name, shape in SHAPES.items() for key, x in stored(kind, *shape).items()}
    layer |= {f"{name}_layernorm.weight": torch.ones(HIDDEN).bfloat16() for name in ("input", "post_attention")}
    rest = {
        f"{name}.weight": stored("bf16", VOCABULARY, HIDDEN)["weight"] for name in ("model.embed_tokens", "lm_head")
    }
    shards = [{f"model.layers.{index}.{key}": x for key, x in layer.items()} for index in range(layers)]
    places = {}
    for number, shard in enumerate([*shards, rest | {"model.norm.weight": torch.ones(HIDDEN).bfloat16()}], 1):
        file = f"model-{number:05d}-of-{layers + 1:05d}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        places |= dict.fromkeys(shard, file)
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", "rope_theta": 5e5}
    config |= {"hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": VOCABULARY, "num_hidden_layers": layers}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    config |= {"quantization_config": SETTINGS[kind]} if SETTINGS[kind] else {}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


if __name__ == "__main__":
    write_model(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))

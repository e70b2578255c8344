"""The tiny models. Each function writes a source under `folder`, and returns what rbln-quant makes of it."""

from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from .. import api
from ..formats.checkpoint import CONFIG, SINGLE_FILE
from ..formats.manifest import write_json
from ..quant.formats import Grid
from ..quant.rounding import code_dtype
from ..targets.compressed_tensors import compressed_tensors_config
from ..targets.scheme import QuantizationConfig

_WIDTH, _VOCABULARY = 256, 512
_SIZES = {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "vocab_size": _VOCABULARY, "num_attention_heads": 4}
_SIZES |= {"num_hidden_layers": 1, "max_position_embeddings": 256, "tie_word_embeddings": False}


def random_model(folder: Path, *, family: str, weights: str) -> Path:
    """Every matrix keeps its input's size, so that each one shows in the logits."""
    config = transformers.AutoConfig.for_model(family, **_SIZES | {"ffn_dim": _WIDTH, "num_hidden_layers": 2})
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    chance, tensors = torch.Generator().manual_seed(0), {}
    with torch.device("meta"):
        shapes = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    for name, empty in shapes.items():
        values = torch.randn(empty.shape, generator=chance)
        if empty.ndim == 1:
            tensors[name] = 0.1 * values + name.endswith("weight")
        else:
            tensors[name] = values if "embed" in name else values / empty.shape[1] ** 0.5
    config.save_pretrained(folder / "source")
    save_file(tensors, folder / "source" / SINGLE_FILE)
    api.quantize(folder / "source", folder / "model", weights=weights)
    return folder / "model"


@dataclass(frozen=True, kw_only=True)
class Probe:
    """A Llama of one layer that carries two known numbers through the step in question, and subtracts them.

    Embeddings are pairs of equal signs, so the norm's output is its weight: `inputs`, in turn. `v_proj` multiplies them
    by `codes`. Attention averages a prompt of one repeated token, and `o_proj` adds the difference of each pair, over
    `expected`, to the next pair. So the claim shows as half of the hidden state, far above any 16-bit error.
    """

    scheme: QuantizationConfig
    inputs: tuple[float, float]
    expected: float  # the difference, if the claim holds
    codes: tuple[int, int] = (1, 1)
    cache_scale: float = 1.0

    def _linears(self) -> dict[str, tuple[Tensor, float]]:
        """Each projection's codes and scale."""
        values = torch.diag(torch.tensor(self.codes).repeat(_WIDTH // 2))
        subtract = torch.kron(torch.eye(_WIDTH // 2).roll(1, 0), torch.tensor([[1.0, -1.0], [1.0, -1.0]]))
        silent = ("self_attn.q_proj", "self_attn.k_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
        linears = dict.fromkeys(silent, (torch.zeros(_WIDTH, _WIDTH), 1.0))
        return linears | {"self_attn.v_proj": (values, 1.0), "self_attn.o_proj": (subtract, 1 / self.expected)}

    def __call__(self, folder: Path) -> Path:
        chance, layer, scheme = torch.Generator().manual_seed(0), "model.layers.0", self.scheme
        signs = torch.randn(_VOCABULARY, _WIDTH // 2, generator=chance).sign()
        tensors = {
            "model.embed_tokens.weight": signs.repeat_interleave(2, 1),
            "lm_head.weight": torch.randn(_VOCABULARY, _WIDTH, generator=chance) / _WIDTH**0.5,
            "model.norm.weight": torch.ones(_WIDTH),
            f"{layer}.input_layernorm.weight": torch.tensor(self.inputs).repeat(_WIDTH // 2).float(),
            f"{layer}.post_attention_layernorm.weight": torch.ones(_WIDTH),
        }
        for name, (codes, scale) in self._linears().items():
            tensors[f"{layer}.{name}.weight"] = codes.to(code_dtype(scheme.weight_format))
            tensors[f"{layer}.{name}.weight_scale"] = torch.full((_WIDTH, 1), scale)
            if scheme.static_activations:
                tensors[f"{layer}.{name}.input_scale"] = torch.ones(1)
        if scheme.quantizes_cache:
            tensors |= {f"{layer}.self_attn.{side}_scale": torch.tensor([self.cache_scale]) for side in "kv"}
        settings = compressed_tensors_config(scheme, Grid(scheme.weight_format), ["lm_head"])
        config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "quantization_config": settings}
        (folder / "source").mkdir()
        write_json(folder / "source" / CONFIG, config | _SIZES)
        save_file(tensors, folder / "source" / SINGLE_FILE)
        api.convert(folder / "source", folder / "model", activations=scheme.activations, kv_cache=scheme.kv_caches)
        return folder / "model"

"""Rewrite the table of each family's status in docs/families.md.

The planner and the compile rules are asked about a checkpoint of each family, which has tensors' shapes and no values.
"""

import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from rbln_quant.errors import RblnQuantError
from rbln_quant.families import FAMILIES, Architecture, ModelSpec, Relabelling
from rbln_quant.formats.checkpoint import Checkpoint
from rbln_quant.formats.describe import Source, describe
from rbln_quant.formats.header import TensorInfo
from rbln_quant.formats.repository import Folder
from rbln_quant.options.groups import JobOptions
from rbln_quant.planning import Plan
from rbln_quant.planning.plan import CALIBRATE, CONVERT, QUANTIZE, Preset
from rbln_quant.planning.planner import make_plan
from rbln_quant.quant.formats import FP8
from rbln_quant.targets import DEFAULT_LAYOUT, DEFAULT_SDK, EXPERTS_LAYOUT, LAYOUTS, REBEL, SDKS
from rbln_quant.targets.compile_rules import resolve
from rbln_quant.targets.graph import GraphOptions
from rbln_quant.targets.scheme import WEIGHTS

PAGE = Path(__file__).parent.parent / "docs" / "families.md"
START, END = "<!-- Written by tools/family_table.py. -->\n", "<!-- End of the table. -->\n"
COLUMNS = (
    *("`model_type`", "Written as", "`convert`", "`quantize`", "`calibrate` measures", "`evaluate`", "`generate`"),
    *("`compile` route", "Served once compiled", "Served as `--layout vllm`"),
)
SDK, NPU = SDKS[DEFAULT_SDK], REBEL.example  # which takes every scheme
LAYERS = 6  # enough for each kind of layer in every family


class Shapes(Checkpoint):
    """Like a checkpoint on the Hub, it is planned without reading a value."""

    @property
    def local(self) -> bool:
        return False


def _config(family: ModelSpec | Relabelling, class_name: str) -> dict:
    """transformers' defaults, but for the depth, and the attention over images that published models have."""
    decoder = {"num_hidden_layers": LAYERS, "num_experts_per_tok": 2, "n_routed_experts": 8}
    if family.model_type == "deepseek_v2":  # whose default is no published model's
        decoder["moe_intermediate_size"] = 1536
    if family.model_type == "axk2":  # the large model's, since the small one's cache is too narrow to be served
        decoder |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    if isinstance(family, Relabelling) and family.config_key:
        decoder = {family.config_key: decoder}
    if isinstance(family, ModelSpec) and family.config_key:
        decoder = {family.config_key: decoder | {"use_bidirectional_attention": family.bidirectional}}
    return {"model_type": family.model_type, "architectures": [class_name], **decoder}


def _tensors(architecture: Architecture, *, in_fp8: bool) -> Iterator[TensorInfo]:
    names = architecture.names
    for table in filter(None, (names.embedding, None if architecture.tied else names.head)):
        yield TensorInfo(f"{table}.weight", "BF16", (architecture.vocabulary, architecture.hidden))
    yield TensorInfo(f"{names.final_norm}.weight", "BF16", (architecture.hidden,))
    for index, block in enumerate(architecture.blocks):
        for name, shape in block.vectors.items():
            if name not in architecture.zero_biases:
                yield TensorInfo(names.in_block(index, name), "BF16", shape)
        linears = dict(block.linears)
        for name, parts in architecture.fused.items():
            rows = sum(linears.pop(part).shape[0] for part in parts)
            linears[name] = replace(block.linears[parts[0]], shape=(rows, architecture.hidden))
        for name, linear in linears.items():
            module, has_codes = names.in_block(index, name), in_fp8 and not linear.in_float
            yield TensorInfo(f"{module}.weight", "F8_E4M3" if has_codes else "BF16", linear.shape)
            if has_codes:
                yield TensorInfo(f"{module}.weight_scale", "F32", ())


def _source(config: dict, folder: Folder, *, in_fp8: bool) -> Source:
    tensors = _tensors(Architecture(config), in_fp8=in_fp8)
    return describe(Shapes(folder, config, {tensor.name: tensor for tensor in tensors}))


def _plans(source: Source, preset: Preset) -> dict[str, Plan]:
    """For fp8 weights, or the only ones that the family takes, by each layout that takes the model."""
    plans, weights = {}, "mxfp4" if SDK.unsupported_weights(source.architecture, FP8) else "fp8"
    for layout in LAYOUTS:
        try:
            plans[layout] = make_plan(source, preset, JobOptions(weights=weights, layout=layout))
        except RblnQuantError:
            continue
    return plans


def _written(plans: dict[str, Plan]) -> str:
    if not plans:
        return "no"
    return "yes" if DEFAULT_LAYOUT in plans else f"{next(iter(plans))} layout"


def _measured(plans: dict[str, Plan]) -> str:
    if not plans:
        return "nothing"
    layout, plan = next(iter(plans.items()))
    formats = {"activations": plan.scheme.activations, "cache": plan.scheme.kv_caches}
    parts = ", ".join(part for part, dtype in formats.items() if dtype != "fp16")
    return parts if layout == DEFAULT_LAYOUT else f"{parts}, in the {layout} layout"


def _route(plan: Plan | None) -> str | None:
    if plan is None:
        return None
    architecture = plan.source.architecture
    try:
        resolve(GraphOptions(npu=NPU), architecture, scheme=plan.scheme, sdk=SDK)
    except RblnQuantError:
        return None
    return SDK.route_name(architecture)


def _served_natively(source: Source) -> str:
    def is_served(weights: str) -> bool:
        job = JobOptions(weights=weights, layout=EXPERTS_LAYOUT, effort="fast")
        try:
            return not make_plan(source, QUANTIZE, job).serving["npu_obstacle"]
        except RblnQuantError:
            return False

    weights = list(filter(is_served, WEIGHTS))
    if not weights:
        return "no"
    return ", ".join(weights)


def _row(config: dict, folder: Folder) -> tuple[str, ...]:
    in_float, in_fp8 = _source(config, folder, in_fp8=False), _source(config, folder, in_fp8=True)
    architecture, quantized = in_float.architecture, _plans(in_float, QUANTIZE)
    route = _route(quantized.get(DEFAULT_LAYOUT))
    return (
        f"`{config['model_type']}`",
        architecture.class_name,
        _written(_plans(in_fp8, CONVERT)),
        _written(quantized),
        _measured(_plans(in_fp8, CALIBRATE)),
        "cosine" if in_float.embeds else "KL",
        "no" if architecture.headless else "yes",
        f"`{route}`" if route else "no",
        "yes" if route and not SDK.serving_obstacle(architecture.class_name) else "no",
        _served_natively(in_float),
    )


def _rows() -> list[tuple[str, ...]]:
    """One for each family, and then one for each embedding class."""
    configs = [_config(family, family.class_name) for family in FAMILIES.values()]
    for family in FAMILIES.values():
        if isinstance(family, ModelSpec) and family.headless_class:
            configs.append(_config(family, family.headless_class))
    with tempfile.TemporaryDirectory() as empty:
        folder = Folder(Path(empty), "shapes")
        return [_row(config, folder) for config in configs]


def with_table(page: str) -> str:
    lines = [COLUMNS, ["---"] * len(COLUMNS), *_rows()]
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    before, _, after = re.split(f"{re.escape(START)}(.*){re.escape(END)}", page, flags=re.DOTALL)
    return f"{before}{START}\n{table}\n{END}{after}"


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text("utf-8")), "utf-8")

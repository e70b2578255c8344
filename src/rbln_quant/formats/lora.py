"""Give each of an adapter's tensors its place in the model, from headers alone."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from ..errors import RblnQuantError, some
from ..families import Architecture, Shape
from .adapter import MERGE_WITH_PEFT, Adapter
from .checkpoint import two_names, unwrapped
from .header import FLOAT_DTYPES, TensorInfo

_FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<part>A\.weight|B\.weight|B\.bias|embedding_A|embedding_B|magnitude_vector)(\.weight)?"
)
_TRAINED_ROWS = ".trainable_tokens_delta"
_COPY, _ORIGINAL = ".modules_to_save.", ".original_module."


@dataclass(frozen=True, kw_only=True)
class Lora:
    """weight + scaling * b @ a (Hu et al., 2021), for all the rows of a stored matrix."""

    a: TensorInfo  # [rank, in]
    b: TensorInfo  # [out, rank]
    scaling: float
    transposed: bool = False  # an embedding's update is the transpose of b @ a
    bias: TensorInfo | None = None  # [out]; scaling times it is added to the layer's bias
    magnitude: TensorInfo | None = None  # the length of each merged row, or an embedding's column (DoRA)
    # For fused experts, `b` has a column for each rank of each expert in turn, and rows for all of a stack's linears.
    expert: int = 0
    experts: int = 1
    first_row: int = 0


@dataclass(frozen=True)
class TrainedRows:
    """Rows of the embedding or the head that an adapter replaces."""

    values: TensorInfo
    tokens: tuple[int, ...]
    bias: None = None


Update = Lora | TrainedRows


def is_lora_tensor(name: str) -> bool:
    return ".lora_" in name


def resized_config(config: dict[str, Any], adapter: Adapter, architecture: Architecture) -> dict[str, Any]:
    """With the vocabulary of the embedding that the adapter holds, as peft saves it once tokens were added."""
    for tensor in adapter.tensors.values():
        name = architecture.our_name(_without_copy(unwrapped(tensor.name)))
        if name != f"{architecture.names.embedding}.weight" or tensor.shape[1:] != (architecture.hidden,):
            continue
        if tensor.shape[0] != architecture.vocabulary:
            size, key = {"vocab_size": tensor.shape[0]}, architecture.config_key
            return config | ({key: config[key] | size} if key else size)
    return config


def _without_copy(name: str) -> str:
    return name.replace(_COPY, ".").replace(_ORIGINAL, ".")


class Updates:
    """An adapter's tensors by our names. Each is taken out once it has its place, so leftovers show."""

    def __init__(self, adapter: Adapter, architecture: Architecture) -> None:
        self._config = adapter.config
        self._architecture = architecture
        self._factors: dict[str, dict[str, TensorInfo]] = defaultdict(dict)
        self._peft_names: dict[str, str] = {}
        self._stacks: dict[str, dict[str, dict[str, TensorInfo]]] = {}  # by module, then as stored
        self._rows: dict[str, tuple[str, TensorInfo]] = {}  # with peft's name for the module
        self._overwrites: dict[str, TensorInfo] = {}  # peft loads them into the base's own parameters
        self._copies: dict[str, TensorInfo] = {}  # and these into modules of their own
        with self._config.malformed():
            for tensor in adapter.tensors.values():
                self._sort(tensor)

    def _sort(self, tensor: TensorInfo) -> None:
        name = unwrapped(tensor.name)
        factor = _FACTOR.fullmatch(name)
        if factor and factor["module"].endswith(".experts"):  # its stacks are told apart only by nested wrappers
            module = self._architecture.our_name(f"{factor['module']}.").rstrip(".")
            self._peft_names[module] = factor["module"]
            stored = tensor.name.rpartition(".lora_")[0]
            self._stacks.setdefault(module, {}).setdefault(stored, {})[factor["part"]] = tensor
            return
        if name.endswith(_TRAINED_ROWS):
            module = name.removesuffix(_TRAINED_ROWS)
            self._rows[self._architecture.our_name(f"{module}.weight").removesuffix(".weight")] = (module, tensor)
            return
        if factor:
            module = self._architecture.our_name(f"{factor['module']}.weight").removesuffix(".weight")
            self._peft_names[module] = factor["module"]
            first = self._factors[module].setdefault(factor["part"], tensor)
            if first != tensor:
                raise two_names(first.name, tensor.name)
            return
        plain = _without_copy(name)
        ours = self._architecture.our_name(plain)
        if _COPY in name:  # peft saves some copies twice, and loads the one under the plain name
            self._copies.setdefault(ours, tensor)
        elif _ORIGINAL not in name and self._config.copies(plain.rpartition(".")[0]):
            self._copies[ours] = tensor
        else:
            self._overwrites[ours] = tensor

    def replace_in(self, pool: dict[str, TensorInfo]) -> None:
        """Put in the tensors that the adapter holds whole: modules_to_save, saved embedding layers and biases."""
        names = self._architecture.names
        embedding, head = f"{names.embedding}.weight", f"{names.head}.weight"
        tied = self._architecture.tied and names.head and embedding in pool and head not in pool
        before = {pool[name].shape[:1] for name in (embedding, head) if name in pool}
        for name, tensor in self._overwrites.items():
            self._replace(pool, embedding if tied and name == head else name, tensor)
        if tied and self._copies.keys() & {embedding, head}:
            pool[head] = pool[embedding]
            if self._config.settings.get("ensure_weight_tying") and embedding in self._copies:
                self._copies[head] = self._copies[embedding]
        for name, tensor in self._copies.items():
            self._replace(pool, name, tensor)
        after = {pool[name].shape[:1] for name in (embedding, head) if name in pool}
        if after != before and after != {(self._architecture.vocabulary,)}:
            raise RblnQuantError(
                f"The adapter of {self._config.where} is for a resized vocabulary, but does not hold both the "
                "embedding and the head at that size. Save it again with save_embedding_layers=True."
            )

    def _replace(self, pool: dict[str, TensorInfo], name: str, tensor: TensorInfo) -> None:
        old, names = pool.get(name), self._architecture.names
        if old is None or old.dtype not in FLOAT_DTYPES:
            raise self._no_place([tensor])
        is_table = name in (f"{names.embedding}.weight", f"{names.head}.weight")
        pool[name] = self._expect(tensor, (*tensor.shape[:1], *old.shape[1:]) if is_table else old.shape)

    def take_stack(self, stack: str, shape: Shape, *, experts: int) -> list[Lora]:
        """For each expert, or none. `shape` is one expert's part, which differs between a block's two stacks."""
        module, _, parameter = stack.rpartition(".")
        for parts in self._stacks.get(module, {}).values():
            a, b, name = parts.get("A.weight"), parts.get("B.weight"), f"{self._peft_names[module]}.{parameter}"
            if not (a and b) or (b.shape[:1] + a.shape[1:]) != shape:
                continue
            with self._config.malformed():
                if not self._config.targets_parameter(name):
                    continue
                rank, scaling = self._config.rank([name]), self._config.scaling([name])
            a = self._expect(parts.pop("A.weight"), (experts * rank, shape[1]))
            b = self._expect(parts.pop("B.weight"), (shape[0], experts * rank))
            own = [replace(a, shape=(rank, shape[1]), offset=a.offset + n * a.size // experts) for n in range(experts)]
            return [Lora(a=part, b=b, scaling=scaling, expert=n, experts=experts) for n, part in enumerate(own)]
        return []

    def _take_rows(self, module: str, shape: Shape) -> TrainedRows:
        name, values = self._rows.pop(module)
        with self._config.malformed():
            tokens = self._config.trained_tokens(name)
            if not all(0 <= token < shape[0] for token in tokens):
                raise ValueError(f"trainable_token_indices go beyond the {shape[0]} tokens")
        return TrainedRows(self._expect(values, (len(tokens), shape[1])), tokens)

    def take(self, module: str, shape: Shape, *, embedding: bool) -> Update | None:
        if module in self._rows:
            return self._take_rows(module, shape)
        parts = self._factors.get(module)
        if not parts or ("embedding_A" in parts and not embedding):  # a leftover, and refused as one
            return None
        name, settings = self._peft_names[module], self._config.settings
        # The config speaks of the model that was trained, or of today's, to which peft maps the tensors' names.
        names = (name, module) if self._architecture.aliases(module) else (name,)
        with self._config.malformed():
            targeted = self._config.targets(names)
            if self._config.targets_parameter(f"{name}.weight"):
                names, targeted = (f"{name}.weight",), True
            rank, scaling = self._config.rank(names), self._config.scaling(names)
        tied_to_target = settings.get("ensure_weight_tying") and module == self._architecture.names.head
        if not (targeted or tied_to_target):
            raise RblnQuantError(
                f"{next(iter(parts.values()))} is for a module that {self._config.where} does not target, so peft "
                "would drop it. Restore the config that belongs to these weights."
            )

        def need(part: str, expected: Shape) -> TensorInfo:
            if part not in parts:
                raise RblnQuantError(
                    f"{name}.lora_{part} is missing, though {self._config.where} calls for it. Save the adapter again."
                )
            return self._expect(parts.pop(part), expected)

        rows, columns = shape
        if embedding:
            a, b = need("embedding_A", (rank, rows)), need("embedding_B", (columns, rank))
            magnitude = need("magnitude_vector", (columns,)) if settings.get("use_dora") else None
            return Lora(a=a, b=b, scaling=scaling, transposed=True, magnitude=magnitude)
        return Lora(
            a=need("A.weight", (rank, columns)),
            b=need("B.weight", (rows, rank)),
            scaling=scaling,
            bias=need("B.bias", (rows,)) if settings.get("lora_bias") else None,
            magnitude=need("magnitude_vector", (rows,)) if settings.get("use_dora") else None,
        )

    def check_all_taken(self) -> None:
        factors = [*self._factors.values(), *(parts for stored in self._stacks.values() for parts in stored.values())]
        left = [tensor for parts in factors for tensor in parts.values()]
        if left := left + [tensor for _, tensor in self._rows.values()]:
            raise self._no_place(left)

    def _expect(self, tensor: TensorInfo, shape: Shape) -> TensorInfo:
        if tensor.shape != shape or tensor.dtype not in FLOAT_DTYPES:
            raise RblnQuantError(
                f"{tensor} does not fit: the base model and {self._config.where} call for floats of the shape "
                f"{list(shape)}. Give the base that the adapter was trained on, and the config that it was saved with."
            )
        return tensor

    def _no_place(self, tensors: list[TensorInfo]) -> RblnQuantError:
        return RblnQuantError(
            f"{some(tensor.name for tensor in tensors)} in {tensors[0].file} cannot be merged into this "
            f"{self._architecture.source_type} model, and dropping it would change the result. Check that the adapter "
            f"was trained on this base. If it was: {MERGE_WITH_PEFT}"
        )

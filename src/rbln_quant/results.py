"""The manifest and what each command returns, as the JSON that they are. docs/output.md describes the manifest."""

from typing import Any, Final, Literal, NotRequired, TypedDict

# How a projection gets from the source to the output, as the manifest names it.
Treatment = Literal["carried", "rescaled", "rounded", "fitted", "float"]
CARRIED: Final = "carried"  # the same codes
RESCALED: Final = "rescaled"  # another fp8 format, moved by value
ROUNDED: Final = "rounded"  # to the nearest level
FITTED: Final = "fitted"  # by the error-compensating solver
FLOAT: Final = "float"  # left in float


class Quantization(TypedDict):
    """The dict that optimum-rbln takes."""

    format: str
    weights: str
    activations: str
    kv_caches: str
    dynamic: NotRequired[bool]


class GridRecord(TypedDict):
    format: str
    per_tensor: bool
    block_size: list[int] | None


Severity = Literal["info", "warning", "failure", "advice"]


class NoteRecord(TypedDict):
    code: str
    severity: Severity
    text: str  # with no local name, and nothing from the data


class Noted(TypedDict):
    notes: list[str]
    note_records: list[NoteRecord]


class AttentionHarm(TypedDict):
    """What rounding a layer's keys to fp8 does."""

    kl: float  # of the attention weights, from the exact ones
    key_noise: float  # the rounding error, against how much the keys differ from each other


class Range(TypedDict):
    """What a static scale holds, and what calibration saw there."""

    limit: float
    peak: NotRequired[float]
    zeroed: NotRequired[float]
    attention: NotRequired[AttentionHarm]  # of the keys


class ProjectionRecord(TypedDict):
    source: str
    treatment: Treatment
    error: float
    measured_against: NotRequired[str]  # added once the run is finished
    input: NotRequired[Range]
    folded_input_scale: NotRequired[float]
    damping: NotRequired[float]
    tokens: NotRequired[int]  # of the calibration data that were routed to its expert


class BlockRecord(TypedDict):
    """One block's part of the manifest, by full module names."""

    layers: dict[str, ProjectionRecord]
    kv_cache: dict[str, dict[str, Range]]


class Origin(TypedDict):
    name: str
    revision: str | None
    format: str
    size: int
    base_model: str | None
    licence: dict[str, str]
    adapter: NotRequired[dict[str, str | None]]  # the name and revision of one that was merged
    edited: NotRequired[bool]  # we wrote it, but its tensors or config are no longer as its manifest says


MIXED_WITH = " + "  # between the names of several sources of data
BUILT_IN = "built-in"  # in place of such a name
TEXT_KINDS = ("english", "korean", "code", "maths", "chats", "tools")
RECALL = "recall"
BUILT_IN_KINDS = (*TEXT_KINDS, RECALL)
GATES = ("max_kl", "min_cosine", "max_task_drop", "max_answer_drop")  # as options, and as keys of an evaluation


class DataRecord(TypedDict):
    data: str  # the sources, in words
    sources: list[str]
    sequences: int
    tokens: int
    sha256: str
    sketch: NotRequired[str]  # hashes of some runs of its tokens, by which `evaluate` knows the text again
    images: NotRequired[int]


Settings = dict[str, Any]  # of someone else's making, or named by a dataclass of ours


class Cost(TypedDict):
    """Of the projections that got one treatment."""

    count: int
    mean_error: float
    worst_error: float


class Run(Noted):
    """A manifest, with its projections summed up."""

    command: str
    rbln_quant_version: str
    source: Origin
    stored_as: list[str]  # the formats of the source's projections
    quantization: Quantization
    weights: str
    recipe: Settings
    steps: list[Settings]
    treatments: dict[str, Cost]
    worst: dict[str, float]  # the few projections with the largest errors
    calibration: DataRecord | None


class Serving(TypedDict):
    npu_obstacle: str | None  # why it runs on no NPU
    serving_obstacle: str | None  # why `vllm serve` will not take it, if need be once it is compiled
    serving_flags: list[str]


class Identity(TypedDict):
    """Digests of a folder's model."""

    weights: str
    settings: str  # the config, tokenizer, template and processor


class Compiled(TypedDict):
    sdk: str | None
    options: Settings
    model: NotRequired[Identity]  # that it was compiled from


class Manifest(BlockRecord, Serving, Noted):
    format_version: int
    rbln_quant_version: str
    quantization: Quantization
    weights: str  # the grid, in words
    grid: GridRecord
    size: int
    source: Origin
    architecture: str | None  # the class that config.json names
    route: str | None  # how the SDK is given the model; None where it is not
    recipe: Settings  # the command, and the fields of JobOptions
    steps: list[Settings]
    task: str
    calibration: DataRecord | None
    suspect: dict[str, str]  # a finding on the weights, activations or kv_cache
    history: list[Run]  # the earlier runs, oldest first
    checksums: dict[str, str]  # by file; empty if the folder was written without
    compiled: NotRequired[Compiled]


class Written(Manifest):
    output: str
    export_call: str | None
    pushed: str | None
    experts: bool


class StoredScheme(TypedDict):
    weights: dict[str, int]
    activations: dict[str, int]
    kv_cache: str


class Conversion(Noted):
    quantization: Quantization
    weights: str
    treatments: dict[str, int]
    size: int


class Inspection(TypedDict):
    source: str
    revision: str | None
    format: str
    producer: str
    model_type: object
    size: int
    files: list[str]
    dtypes: dict[str, int]
    ready: Quantization | None
    options: list[str]
    scheme: StoredScheme | None
    scales: dict[str, int] | None
    conversion: Conversion | None
    refused: str | None
    quantize_options: list[str] | None  # for a float model: flags with which `quantize` would take it


class LayerError(TypedDict):
    layer: int
    error: float
    error_by_source: dict[str, float]


class Measures(TypedDict):
    """None where there is no reference, or where the model has no logits."""

    tokens: int
    windows: int
    perplexity: float | None
    reference_perplexity: float | None
    kl: float | None
    kl_interval: list[float] | None  # 95%, low and high, over the windows; None for a single one
    kl_percentiles: dict[str, float] | None  # over the tokens
    top1: float | None
    kl_by_source: dict[str, float] | None


class PositionBucket(TypedDict):
    """Some positions of every window."""

    start: int
    stop: int
    kl: float
    kl_by_source: dict[str, float]


class TaskScore(TypedDict):
    metric: str  # as lm-evaluation-harness names it
    samples: int
    accuracy: float
    stderr: float | None
    reference_accuracy: float | None
    reference_stderr: float | None
    dropped: bool  # below the reference by more than chance explains, question by question
    drop_interval: list[float] | None  # 95%, of the reference's accuracy less this one


class NextToken(TypedDict):
    text: str
    probability: float


class Passage(TypedDict):
    """A place where the next token moved most."""

    kind: str
    built_in: bool
    kl: float
    context: str
    candidate: list[NextToken]  # the likeliest few
    reference: list[NextToken]


class Recall(TypedDict):
    """Facts from the start of a window, asked for at its end."""

    facts: int
    length: int  # of the window, in tokens
    recalled: float
    reference_recalled: float | None


class AnswerPair(TypedDict):
    built_in: bool
    prompt: str  # its last message
    shared: str  # with which both answers start
    candidate: str  # the rest
    reference: str | None
    faults: list[str]  # of the candidate's, that the reference's lacks


class Answers(TypedDict):
    """Greedy answers to the same prompts. Shares are from 0 to 1, and None without a reference."""

    prompts: int
    max_new_tokens: int
    finished: float
    reference_finished: float | None
    looped: float
    reference_looped: float | None
    length: float  # in tokens, on average
    reference_length: float | None
    tool_prompts: int  # that offer tools
    tool_calls_parsed: float | None  # of those
    reference_tool_calls_parsed: float | None
    tool_calls_matched: float | None  # of those on which either model makes a call that parses
    identical: float | None
    first_difference: float | None  # the tokens that two differing answers share, as a median
    examples: list[AnswerPair]


class Scores(Measures):
    by_position: list[PositionBucket]
    images: Measures | None  # on the answers about images
    by_kind: dict[str, Measures]  # for each kind of built-in text, and each source of --data
    passages: list[Passage]
    recall: Recall | None
    answers: Answers | None
    tasks: dict[str, TaskScore]
    cosine: float | None
    worst_cosine: float | None
    layers: list[LayerError]


class Evidence(Identity):
    """Digests of all that decided a result."""

    folder: str  # where the checkpoint was
    reference: str | None
    files: dict[str, str]  # of the reference and the data, by absolute path


class Evaluation(Scores, Noted):
    checkpoint: str
    reference: str | None
    reference_revision: str | None  # the commit, if it is on the Hub
    adapter: str | None  # that was merged into the reference
    data: str  # the sources, in words
    sources: list[str]
    quantization: Quantization | None
    npu: str | None
    max_kl: float | None
    min_cosine: float | None
    max_task_drop: float | None
    max_answer_drop: float | None
    chat: bool  # the tasks went through the chat template
    share_text: bool
    failures: list[str]  # of the gates
    advice: list[str]  # on how to pass them
    passed: bool
    saved: bool
    evidence: Evidence | None  # None if it was saved without


class Candidate(Evaluation):
    size: int  # on disk
    weights: int  # bytes on the devices, all together
    num_devices: int | None  # the fewest of `npu` that hold it; None if it does not run there


class Difference(TypedDict):
    """The first's figure less the second's, paired by window or by question."""

    measure: str  # kl, image_kl, cosine, or a task's name
    difference: float
    interval: list[float] | None  # 95%
    p_value: NotRequired[float]  # of the exact test, for answers that are right or wrong
    better: str | None  # the checkpoint, or None where they cannot be told apart


class Pair(TypedDict):
    first: str
    second: str
    distinguishable: bool  # by the first of the differences, which is the main measure
    differences: list[Difference]


class Comparison(TypedDict):
    reference: str
    data: str
    max_seq_len: int | None  # for which the devices are counted; None for each model's default
    batch_size: int
    candidates: list[Candidate]
    pairs: list[Pair]
    best: str | None  # the candidate that is measurably closer to the reference than every other
    choose: bool
    chosen: str | None  # the smallest candidate that passes every gate, if that was asked for
    verdict: str
    failures: list[str]  # of the gates
    passed: bool
    notes: list[str]


class Generation(TypedDict):
    checkpoint: str
    text: str
    tokens: list[int]
    prompt_tokens: int
    stopped_by: str


class Speed(TypedDict):
    """Of one request by itself, as its client saw it."""

    time_to_first_token: float  # seconds
    tokens_per_second: float | None  # after the first; None if they all came at once


class Answer(TypedDict):
    """A prompt, and a server's greedy answer."""

    kind: Literal["text", "chat", "long"]
    request: Settings  # `prompt`, as text or ids, or `messages` and any `tools`
    prompt_tokens: int
    prompt_ids: list[int] | None  # if the server told them
    tokens: list[int]
    top: list[dict[str, float]]  # at each token, the highest log-probabilities by token id


class Recording(TypedDict):
    rbln_quant_recording: int  # the version of this format
    time: str  # ISO 8601; some chat templates write the date
    built_in: bool  # the prompts
    answers: list[Answer]
    speed: Speed


class Agreement(TypedDict):
    """Mean distances from the simulator's log-probabilities, in nats, over the server's top few at each token."""

    prompts: int
    longest_prompt: int
    tokens: int
    gap: float  # the server's
    noise: float  # the simulator's own, when it rounds to bfloat16
    top1: float


class Verified(TypedDict):
    """As `verify --save` keeps it: with no address, and no text."""

    passed: bool
    time: str
    built_in: bool
    tolerance: float
    agreement: dict[str, Agreement]  # for "all" the prompts, and for each kind
    failures: list[str]
    speed: Speed
    evidence: Evidence | None


class Verification(Verified):
    checkpoint: str
    details: list[str]  # the text at which the two part
    bench_command: str | None
    saved: bool
    notes: list[str]


class Recorded(TypedDict):
    checkpoint: str
    recording: str
    prompts: int
    speed: Speed
    bench_command: str
    notes: list[str]


class Claim(TypedDict):
    name: str
    status: Literal["holds", "fails", "not run"]
    statement: str
    needed: bool  # by what rbln-quant writes for this NPU by default
    detail: str


class Selftest(TypedDict):
    npu: str
    versions: dict[str, str | None]  # of rbln-quant, and of the SDK's packages
    claims: list[Claim]
    failures: list[str]  # the names of the needed claims that do not hold
    passed: bool
    output: NotRequired[str]  # the file, which holds the rest


class DeviceMemory(TypedDict):
    """Bytes on each device."""

    weights: int
    kv_cache: int
    available: int


class Compilation(TypedDict):
    checkpoint: str
    output: str | None
    dry_run: bool
    npu: str
    sdk: str
    sdk_version: str | None
    quantization: Quantization | None
    options: Settings  # the vendor's rbln_config
    flags: list[str]
    memory: DeviceMemory | None
    notes: list[str]
    checked: list[str]
    not_checked: list[str]
    logit_error: float | None
    route: str  # the SDK's call that is given the model
    serving_obstacle: str | None  # why vllm-rbln cannot serve the compiled model


class Placement(TypedDict):
    """A model on some devices. Sizes are bytes on each."""

    replicas: int  # copies of the model that share the batch; all else is of one of them
    num_devices: int
    fits: bool
    weights: int
    kv_cache: int
    max_batch_size: int  # that fits these devices; 0 if not even one sequence does
    commands: list[str]
    notes: list[str]


class SchemeCandidate(Placement):
    quantization: Quantization
    layout: str


class SizingResult(TypedDict):
    source: str
    revision: str | None
    architecture: str
    npu: str
    max_seq_len: int
    batch_size: int
    available: int  # bytes on each device
    candidates: list[SchemeCandidate]  # the most accurate first
    unquantized: Placement | None  # None unless the source is a float model that compiles as it is
    not_offered: list[str]  # why other schemes that the NPU has are refused for this model
    recommended: SchemeCandidate | None  # None if nothing fits
    reason: str
    notes: list[str]


class Report(TypedDict):
    output: str
    url: str
    verdict: str
    warnings: list[str]
    comparison: str | None  # its verdict
    notes: list[str]


class StepResult(TypedDict):
    step: str
    skipped: bool
    result: Any  # what that step's function returns


class RunResult(TypedDict):
    passed: bool
    chosen: str | None  # of several [[quantize]] tables, the output that the recipe went on with
    steps: list[StepResult]


def significant(value: float) -> float:
    """As figures are recorded."""
    return float(f"{value:.4g}")


# Rules of thumb, which the report shows: the most KL, and the least cosine, for its first two grades.
KL_LIMITS, COSINE_LIMITS = (0.05, 0.2), (0.99, 0.95)

"""From a described source and what was asked for to a plan."""

import itertools
from contextlib import suppress
from dataclasses import replace

from ..errors import RblnQuantError
from ..formats import scales
from ..formats.describe import Source
from ..notes import Note
from ..options.groups import JobOptions
from ..output.layout import Output, as_target_takes, projection_grids
from ..quant.formats import FORMATS, FP8, NVFP4
from ..results import CARRIED, FITTED, FLOAT, ROUNDED
from ..targets import DEFAULT_LAYOUT, DEFAULT_SDK, EXPERTS_LAYOUT, LAYOUTS, SDKS, check_npu, npu_named, target_for
from ..targets.scheme import eight_bit_activations
from .activations import SchemeChooser
from .methods import choose_method
from .notes import plan_notes
from .plan import QUANTIZE, Plan, Preset, Request
from .steps import Method
from .weights import choose_grid, choose_treatments, fitted_projections, unfoldable_pre_scales


def make_plan(source: Source, preset: Preset, options: JobOptions) -> Plan:
    """Headers and configs decide nearly everything. A local source's scales are read and checked as well."""
    given, plan = source, decide(source, preset, options)
    source = plan.source
    if options.npu and (reason := plan.serving["npu_obstacle"]):
        raise RblnQuantError(f"This would not be served on {options.npu}: {reason}. {_what_would_serve(plan, given)}")
    if options.npu and not options.layout:
        _check_fitting_pays(plan, given)
    if source.checkpoint.local:
        scales.check_stray_biases(source)
        scales.check_carried(
            source,
            inputs=plan.output.grids if plan.method.carry_input_scales else (),
            cache=plan.method.carry_cache_scales,
        )
        source.checkpoint.check_companions()
    plan_notes(plan)  # which reads, and so checks, the small files
    return plan


def _check_fitting_pays(plan: Plan, source: Source) -> None:
    """It takes hours, and experts that stay in float leave it little to save."""
    if not (plan.method.solve and plan.leaves_experts_in_float):
        return
    for weights in (NVFP4.name, FP8.name):
        job = JobOptions(weights=weights, npu=plan.options.npu, layout=EXPERTS_LAYOUT)
        with suppress(RblnQuantError):
            if not decide(source, QUANTIZE, job).serving["npu_obstacle"]:
                break
    else:
        return
    raise RblnQuantError(
        f"With {plan.scheme}, {plan.options.npu} would keep the experts in float, and they are nearly all "
        "of the model. "
        f"Use --weights {weights} with 16-bit activations, which quantizes them, or pass --layout {DEFAULT_LAYOUT} "
        "to go on."
    )


def _what_would_serve(plan: Plan, source: Source) -> str:
    """The nearest job that runs on the same NPU."""
    if ragged := plan.output.target.ragged_projections(plan.output.contents):
        with suppress(RblnQuantError):
            narrower = replace(plan.options, keep_float=(*plan.options.keep_float, *ragged))
            if not decide(source, plan.preset, narrower).serving["npu_obstacle"]:
                return f"Add {' '.join(f'--keep-float {name}' for name in ragged)}, which is served."
    asked, runs_only = replace(plan.options, group_size=None, keep_float=()), None
    for layout, weights in itertools.product(
        LAYOUTS[::-1], dict.fromkeys([plan.scheme.weights, "int8", "fp8", "mxfp4"])
    ):
        try:
            other = decide(source, plan.preset, replace(asked, layout=layout, weights=weights))
        except RblnQuantError:
            continue
        if other.serving["npu_obstacle"]:
            continue
        flags = f"--weights {weights} --layout {layout}{' and no --group-size' if plan.options.group_size else ''}"
        if not other.output.target.serving_obstacle(other.output.class_name):
            return f"Use {flags}, which is served."
        runs_only = runs_only or f"Use {flags}, which runs in optimum-rbln, though not in a server."
    return runs_only or "Nothing made from this source runs there. Drop --npu, for transformers or a GPU."


def _usual_layout(source: Source, options: JobOptions) -> str:
    """optimum, unless it cannot take this model or these weights, or would undo experts that need not be."""
    architecture, sdk, native = source.architecture, SDKS[options.sdk], target_for(DEFAULT_SDK, EXPERTS_LAYOUT)
    if options.sdk != DEFAULT_SDK:
        return DEFAULT_LAYOUT
    if sdk.lacks_family(architecture):
        return EXPERTS_LAYOUT
    format = FORMATS.get(options.weights or "")
    if (
        format
        and sdk.unsupported_weights(architecture, format)
        and not native.unsupported_weights(architecture, format)
    ):
        return EXPERTS_LAYOUT
    if sdk.quantizes_experts(architecture) or not any(linear.quantized for linear in source.routed_experts()):
        return DEFAULT_LAYOUT
    is_only_served_in_float = native.lacks_family(architecture) and not sdk.serving_obstacle(architecture.class_name)
    return DEFAULT_LAYOUT if is_only_served_in_float else EXPERTS_LAYOUT


def decide(source: Source, preset: Preset, options: JobOptions) -> Plan:
    """The layout, the scheme and the method, with no check of the source's files and only the notes on the scheme."""
    if options.layout:
        return _decide(source, preset, options, for_npu=bool(options.npu))
    architecture, running = source.architecture, None
    leaves_experts = architecture.has_experts and not SDKS[options.sdk].quantizes_experts(architecture)
    for layout in (LAYOUTS[::-1] if leaves_experts else LAYOUTS) if options.npu else ():
        with suppress(RblnQuantError):
            plan = _decide(source, preset, replace(options, layout=layout), for_npu=True)
            if plan.serving["npu_obstacle"]:
                continue
            if not plan.output.target.serving_obstacle(plan.output.class_name):
                return plan
            running = running or plan
    return running or _decide(source, preset, replace(options, layout=_usual_layout(source, options)), for_npu=True)


def _decide(source: Source, preset: Preset, options: JobOptions, *, for_npu: bool) -> Plan:
    target = target_for(options.sdk, str(options.layout))
    source = as_target_takes(source, target)
    request = Request(source=source, preset=preset, options=options, target=target, for_npu=for_npu)
    source.architecture.check_equivalent()
    target.check_model(source.architecture, options.npu)

    multiplied = unfoldable_pre_scales(request)
    grid = choose_grid(request, pre_scales_fold=not multiplied)
    grids = projection_grids(source.architecture, target, grid)
    treatments = choose_treatments(request, grids, multiplied)
    effort = options.effort or ("balanced" if preset.requantizes and grid.format.is_coarse else "fast")
    if set(treatments.values()) <= {CARRIED, FLOAT}:
        effort = "fast"
    if effort != "fast":
        treatments |= dict.fromkeys(fitted_projections(source, grid, treatments), FITTED)
        multiplied = {name for name, linear in source.projections() if linear.pre_scale}

    chooser = SchemeChooser(request, weights=grid.format, multiplied=bool(multiplied), refitted=effort != "fast")
    scheme = chooser.scheme()
    if options.npu:
        check_npu(options.npu, scheme)
    if reason := target.unsupported_scheme(scheme):
        raise RblnQuantError(reason)

    method = choose_method(
        request,
        scheme,
        grid=grid,
        rounds=ROUNDED in treatments.values(),
        effort=effort,
        measures_inputs=chooser.measures(options.activations),
        measures_cache=chooser.measures(options.kv_cache),
    )
    output = Output(
        source=source,
        target=target,
        scheme=scheme,
        grid=grid,
        grids={name: grids[name] for name, how in treatments.items() if how != FLOAT},
        treatments=treatments,
        transformed=_transformed(source, method),
    )
    plan = Plan(
        preset=preset, options=options, effort=effort, output=output, method=method, multiplied=frozenset(multiplied)
    )
    _check_data_use(plan)
    return replace(plan, notes=tuple(chooser.notes))


def _transformed(source: Source, method: Method) -> frozenset[str]:
    if method.rotate_residual:
        return frozenset([*source.tables, *filter(source.architecture.writes_to_stream, source.passed_through)])
    if method.fit_head:
        return frozenset(source.tables.keys() - {source.architecture.names.embedding})
    return frozenset()


def with_fp16_cache(plan: Plan, harm: str) -> Plan:
    """The same plan, less an fp8 cache that nobody asked for."""
    output = replace(plan.output, scheme=replace(plan.scheme, kv_caches="fp16"))
    changed = replace(plan, output=output, method=replace(plan.method, measure_cache_scales=None))
    note = Note("cache_harm", f"The KV cache is left in fp16: {harm}. --kv-cache fp8 overrides this.")
    return replace(changed, notes=(note, *plan.notes))


def _nothing_to_calibrate(plan: Plan) -> RblnQuantError:
    """Only ways out that this NPU and this runtime allow."""
    target, npu, ways = plan.output.target, plan.options.npu, []
    activations = eight_bit_activations(plan.scheme.weights)
    takes_inputs = target.quantizes_activations and not plan.grid.format.for_experts
    if takes_inputs and not target.unsupported_scheme(replace(plan.scheme, activations=activations)):
        ways.append(f"pass --activations {activations}")
    if (not npu or npu_named(npu).fp8) and not target.unsupported_cache(plan.source.architecture, plan.scheme.weights):
        ways.append("pass --kv-cache fp8")
    ways.append("run `rbln-quant convert`")
    return RblnQuantError(
        f"There is nothing to calibrate: {plan.scheme} has no scales to measure. Instead, {' or '.join(ways)}."
    )


def _check_data_use(plan: Plan) -> None:
    options, architecture = plan.options, plan.source.architecture
    if plan.preset.measures_all and not plan.needs_data and not plan.scheme.dynamic:
        raise _nothing_to_calibrate(plan)
    if options.static and not plan.scheme.static_activations:
        activations = eight_bit_activations(plan.scheme.weights)
        raise RblnQuantError(f"--static applies to quantized activations: add --activations {activations}, or drop it.")
    if options.seq_len and plan.needs_data and options.seq_len > architecture.context:
        raise RblnQuantError(
            f"--seq-len {options.seq_len} is more than the model's {architecture.context} positions: lower it."
        )

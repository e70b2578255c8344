"""The conditions under which lm-evaluation-harness runs: quiet, repeatable, and with its templates in a sandbox."""

import importlib
import logging
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial

import huggingface_hub
import numpy as np
import torch
from jinja2 import StrictUndefined
from jinja2.sandbox import SandboxedEnvironment
from tqdm import tqdm

from ..errors import RblnQuantError
from ..formats.files import local_path
from ..options.groups import HubOptions

PYTHON_SEED, SEED = 0, 1234  # the harness's own defaults
_WAY_OUT = "Install the extra for it: pip install '.[tasks]' in a clone of rbln-quant."


def require_harness() -> None:
    try:
        for module in ("lm_eval.tasks._factory", "lm_eval.models.huggingface"):
            importlib.import_module(module)
        import datasets
    except ImportError as error:
        raise RblnQuantError(f"--tasks needs lm-evaluation-harness ({error}). {_WAY_OUT}") from None
    if int(datasets.__version__.split(".")[0]) < 4:
        raise RblnQuantError(f"datasets {datasets.__version__} can run a data set's own code. {_WAY_OUT}")


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def _seeded() -> Iterator[None]:
    """Some tasks shuffle their choices or sample their answers, with the global generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(gpus):
        random.seed(PYTHON_SEED)
        np.random.seed(SEED)
        torch.manual_seed(SEED)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def contained(hub: HubOptions) -> Iterator[None]:
    """The harness has no arguments for these settings, so its modules' own are changed for a while."""
    import datasets
    import lm_eval.api.task
    import lm_eval.utils

    # In the harness's own environment, a template can reach all of Python.
    sandbox = SandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True)
    sandbox.filters.update(lm_eval.utils.env.filters)
    settings = [
        (lm_eval.utils, "env", sandbox),
        (lm_eval.api.task, "tqdm", partial(tqdm, disable=True)),
        (datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),  # a request, even for a local file
    ]
    if hub.cache_dir:
        settings.append((datasets.config, "HF_DATASETS_CACHE", local_path(hub.cache_dir)))
    if hub.local_files_only:
        settings += [(module, "HF_HUB_OFFLINE", True) for module in (datasets.config, huggingface_hub.constants)]

    with ExitStack() as stack:
        for setting in settings:
            stack.enter_context(_replaced(*setting))
        if not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        # It warns of being given a loaded model, and of each long question, which we count instead.
        model_log = logging.getLogger("lm_eval.models.huggingface")
        stack.callback(model_log.setLevel, model_log.level)
        model_log.setLevel(logging.ERROR)
        stack.enter_context(redirect_stdout(sys.stderr))
        stack.enter_context(_seeded())
        yield
